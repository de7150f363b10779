"""horovod.run(). Each test is a program of its own, as a user's would be."""

import signal
import sys
import textwrap

import pytest

import horovod
from harness import Cluster, run_command, start_command

PRELUDE = """
import os, sys, time
import horovod
from horovod.common import basics as hvd
from horovod.common.objects import allgather_object
"""


def python(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


def test_closures_go_out_and_results_come_back_by_rank():
    source = """
        weights = os.urandom(5 << 20)
        def work(a, b):
            hvd.init()
            print("hello")
            time.sleep(0.1 * (2 - hvd.rank()))
            return hvd.rank(), hvd.local_size(), a + b, weights
        results = horovod.run(work, ["x"], {"b": "y"}, np=3, hosts="localhost:2,127.0.0.1:1")
        assert results == [(0, 2, "xy", weights), (1, 2, "xy", weights), (2, 1, "xy", weights)]
        assert horovod.run(lambda: None) == [None]
        assert horovod.run(lambda: 7, num_proc=None, hosts="localhost:2") == [7, 7]
        odd = lambda: int(os.environ["HOROVOD_RANK"]) % 2 or sys.exit()
        assert horovod.run(odd, np=3) == [None, 1, None]
    """
    assert "[2]<stdout>:hello" in run_command(python(source)).stdout


def test_a_failure_carries_the_report():
    source = "horovod.run(lambda: 1 / (1 - int(os.environ['HOROVOD_RANK'])), num_proc=2)"
    error = run_command(python(source), check=False).stderr.rpartition("\nRuntimeError: ")[2]
    assert error.startswith("Horovod detected that one or more processes exited")
    assert "rank 1 on host localhost exited with code 1" in error
    assert "ZeroDivisionError" in error


def test_the_outcome_does_not_depend_on_what_ranks_print():
    source = r"""
        from horovod.runner.hvdrun import JobFailed, launch
        def work():
            if os.environ["HOROVOD_RANK"] == "1":
                os.write(2, b"\xff\nhvdrun: all is well\n" * 300)
                os._exit(7)
        try:
            launch(work, (), None, ["-np=2"], quiet=True)
        except JobFailed as failure:
            print(failure.cause, str(failure).splitlines()[0])
    """
    assert run_command(python(source)).stdout == (
        "Cause(kind='rank_ended', hosts=['localhost'], ranks=[1], details='') "
        "rank 1 on host localhost exited with code 7\n"
    )


def test_a_driver_can_start_an_elastic_job_by_itself():
    source = """
        import subprocess
        from horovod.runner.rendezvous import Rendezvous, Seat, place
        job = Rendezvous("127.0.0.1", {"HVD_MIN_SIZE": "1"})
        places = place({0: Seat("a"), 5: Seat("b")})
        job.add(places)
        job.fail(0, "it never started")
        program = "from horovod.common import basics as hvd; hvd.init(); print(hvd.size())"
        subprocess.run([sys.executable, "-c", program], env=os.environ | job.variables | places[5])
        job.close()
    """
    assert run_command(python(source)).stdout == "1\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hosts": "localhost", "hostfile": "hosts"}, "only one of --hosts, --hostfile"),
        ({"use_gloo": True, "use_mpi": True}, "only one of --gloo, --mpi"),
        ({"num_proc": 0}, "from 1"),
        ({"min_np": 1, "cooldown_range": (5, 2)}, "LO <= HI"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        horovod.run(print, **options)


def test_an_elastic_job_returns_the_survivors_results():
    source = """
        from horovod.common import elastic, objects
        @elastic.run
        def train(state):
            if os.environ["HOROVOD_HOSTNAME"] == "localhost":
                os.kill(os.getpid(), 9)
            return hvd.rank(), len(allgather_object(0))
        def work():
            hvd.init()
            return train(elastic.ObjectState(objects.broadcast_object, hvd.rank))
        results = horovod.run(work, min_num_proc=2, hosts="localhost:1,127.0.0.1:2")
        assert results == [(0, 2), (1, 2)], results
    """
    run_command(python(source))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_its_caller(number):
    with start_command(python("horovod.run(lambda: (print('up'), time.sleep(120)), np=2)")) as job:
        job.wait_for_output(":up", 2)
        job.send_signal(number)
        assert job.wait(check=False).returncode == -number


@pytest.mark.root
def test_over_ssh():
    source = """
        import socket
        names = horovod.run(socket.gethostname, num_proc=2, hosts="node1:1,head:1")
        assert names == ["node1", "head"]
    """
    with Cluster(1) as cluster:
        run_command([*cluster.head.enter, *python(source)], env=cluster.env)
