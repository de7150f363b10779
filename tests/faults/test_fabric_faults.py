"""The faults of test_detection.py, with libfabric between the hosts.

The provider is `tcp` unless FI_PROVIDER names another, as test_fabric_extended.py does.
"""

import os
import signal
import time

import pytest
import test_detection as detection
from test_detection import IMPATIENT, extended

from harness import Cluster, start

LARGE = 3_000_000


@pytest.fixture(autouse=True)
def over_libfabric(monkeypatch):
    monkeypatch.setenv("HVD_TRANSPORT", "fabric")
    monkeypatch.setenv("FI_PROVIDER", os.environ.get("FI_PROVIDER", "tcp"))
    monkeypatch.setenv("HVD_PARCEL_BYTES", "0")  # Or small tensors would bypass libfabric.


@pytest.mark.parametrize(
    ("victim", "host", "length"), [(2, "127.0.0.1", LARGE), extended(0, "localhost", 1)]
)
def test_a_killed_rank(victim, host, length):
    detection.test_a_killed_rank_is_named_and_reported(victim, host, length)


@pytest.mark.parametrize(
    ("victim", "host", "length"), [(1, "127.0.0.1", LARGE), extended(0, "localhost", 1)]
)
def test_a_killed_agent(victim, host, length):
    detection.test_a_killed_agent_is_named(victim, host, length)


@pytest.mark.extended
def test_a_frozen_agent():
    detection.test_a_frozen_agent_is_a_silent_host()


@pytest.mark.root
@pytest.mark.extended
def test_a_host_that_is_cut_off():
    detection.test_a_host_that_is_cut_off_is_named(2, None)


@pytest.mark.root
@pytest.mark.parametrize("only", ["in", extended("out")])
def test_a_cut_that_only_libfabric_can_see(only):
    detection.test_a_cut_between_two_hosts_that_exchange_no_heartbeats_is_named(only)


@pytest.mark.extended
def test_a_stopped_rank_is_no_silent_host():
    """Its agent sits idle for longer than a silent peer is given, while the other waits for it."""
    with start(detection.train, LARGE, hosts=detection.TWO_HOSTS, env=IMPATIENT) as job:
        victim = detection.wait_for_training(job, 3)[2]
        os.kill(victim, signal.SIGSTOP)
        time.sleep(3 * detection.SILENCE)
        os.kill(victim, signal.SIGCONT)
        detection.finish(job)


@pytest.mark.extended
def test_a_machine_that_freezes_for_a_while():
    detection.test_a_machine_that_freezes_for_a_while_is_no_failure()


@pytest.mark.root
@pytest.mark.extended
def test_an_elastic_job_goes_on_without_a_host_that_was_cut_off():
    program = """
        import os
        from horovod.common import basics as hvd, elastic
        from horovod.common.objects import allgather_object, broadcast_object

        @elastic.run
        def train(state):
            print(f"one of {hvd.size()}")
            while True:
                assert allgather_object(bytes(1 << 20)) == [bytes(1 << 20)] * hvd.size()
                if hvd.size() == 2:
                    return
                print("a step")

        hvd.init()
        train(elastic.ObjectState(broadcast_object, hvd.rank))
    """
    flags = ["--min-np", 2]
    with Cluster(3) as cluster, cluster.start(program, flags=flags, env=IMPATIENT) as job:
        job.wait_for_output("a step", 9)
        cluster.hosts[2].partition(*cluster.hosts[:2])
        assert job.wait().stdout.count("one of 2") == 2
