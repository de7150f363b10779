"""Encrypted jobs, as a capture of their network shows them."""

import contextlib
import io
import json
import os
import re
import secrets
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import horovod
from harness import (
    Cluster,
    abi,
    fake_nvidia,
    messages,
    run,
    run_command,
    smoke,
    start_command,
    wait_until,
)
from harness.capture import Capture, is_tls_1_3, without_ssh
from horovod.common import basics as hvd
from horovod.common import elastic
from horovod.common.objects import allgather_object, broadcast_object

# Each fills two elements of int64.
SMALL, LARGE, GATHERED = b"a small tensor..", b"a large tensor..", b"a gathered one.."
PARCEL, MAIL, SHIPMENT = b"a blocking call.", b"a small message.", b"a large message."
NAME = "the.name.of.a.layer"
SECRETS = [SMALL, LARGE, GATHERED, PARCEL, MAIL, SHIPMENT, NAME.encode()]
TWO_HOSTS = "localhost:1,127.0.0.1:1"
ON = {"HVD_ENCRYPT": 1}
TOKEN = secrets.token_hex(16)


@pytest.fixture(scope="module")
def cluster():
    if os.geteuid():
        pytest.skip("needs root, for namespaces")
    with Cluster(3) as cluster:
        yield cluster


def seen_in(streams, markers):
    return [marker for marker in markers if any(marker in data for data in streams.values())]


def assert_all_tls(streams, connections):
    ours = without_ssh(streams)
    assert len(ours) >= 2 * connections
    assert not {key: data[:40] for key, data in ours.items() if not is_tls_1_3(data)}


def send_secrets():
    """Returns the token. Only rank 0 adds to the sums, so that they keep its bytes."""
    job = abi.Session()
    # Repeated, since a repeat may take another path.
    for marker, copies in [(SMALL, 4)] * 4 + [(LARGE, 100_000)] * 2:
        values = np.frombuffer(marker * copies, np.int64)
        total = job.run(abi.ALLREDUCE, values * (job.rank == 0), name=f"{NAME}.{copies}")
        assert (total == values).all()
    rows = np.frombuffer(GATHERED * 20_000, np.int64)
    assert (job.run(abi.ALLGATHER, rows) == np.tile(rows, job.size)).all()
    values = np.frombuffer(PARCEL * 4, np.int64)
    assert (job.run(abi.ALLREDUCE, values * (job.rank == 0), flags=abi.WILL_WAIT) == values).all()
    for marker, copies in [(MAIL, 4), (SHIPMENT, 50_000)]:
        values = np.frombuffer(marker * copies, np.int64)
        if job.rank == 0:
            messages.send(job, values.copy(), job.size - 1).wait()
        elif job.rank == job.size - 1:
            assert (messages.receive(job, values * 0, 0).wait() == values).all()
    job.value(abi.BARRIER)
    job.close()
    return os.environ["HVD_JOB_TOKEN"].encode()


@pytest.mark.parametrize("memory", ["host", pytest.param("gpu", marks=fake_nvidia.needed)])
def test_a_capture_shows_tensors_and_names_only_without_encryption(cluster, memory):
    env = {}
    if memory == "gpu":
        # The fake NCCL uses no network, and this one would be preferred.
        env = fake_nvidia.environment() | {"NCCL_NET": "IB"}
    options = {"hosts": "node1:2,node2:1,node3:1"}
    with Capture(cluster) as capture:
        plain_env = env | {"HVD_GPU_ROUTE": "peer-pinned"}
        [token, *_] = cluster.run(send_secrets, env=plain_env, **options).values
        assert seen_in(capture.streams(), [*SECRETS, token]) == SECRETS
    with Capture(cluster) as capture:
        [token, *_] = cluster.run(send_secrets, env=env, flags=["--encrypt"], **options).values
        streams = capture.streams()
    assert seen_in(streams, [*SECRETS, token]) == []
    # Three to the rendezvous, two in the tree, and bulk.
    assert_all_tls(streams, connections=3 + 2 + 2)
    assert sum(map(len, without_ssh(streams).values())) > 4 * len(LARGE) * 100_000


def test_hvdctl_reads_the_status_with_tls(cluster):
    source = f"hvd.init(); hvd.rank() or total({NAME!r}); time.sleep(120)"
    command = [*cluster.head.enter, "hvdrun", "--encrypt", "-H", "node1:1,node2:1"]

    def shows_the_name(machine):
        answer = run_command([*machine.enter, "hvdctl", "status", "--json"]).stdout
        return any(NAME in json.dumps(job) for job in json.loads(answer)["jobs"])

    with (
        Capture(cluster) as capture,
        start_command([*command, *smoke.command(source)], env=cluster.env),
    ):
        for machine in (cluster.head, cluster.hosts[1]):
            wait_until(lambda machine=machine: shows_the_name(machine), "the status of node1")
        streams = capture.streams()
    assert seen_in(streams, [NAME.encode()]) == []
    assert_all_tls(streams, connections=4)
    cluster.assert_idle()


def rank(cluster, number, host, size=2, source="hvd.init(); report()", **env):
    """One process of a job that has no launcher."""
    env = {
        "HOROVOD_RANK": number,
        "HOROVOD_SIZE": size,
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": "node1",
        "HOROVOD_GLOO_RENDEZVOUS_PORT": 7000,
        "HVD_JOB_TOKEN": TOKEN,
        "HOME": cluster.folder,
        **env,
    }
    return start_command([*cluster.hosts[host].enter, *smoke.command(source)], env=env)


def finish(*jobs, check=True):
    with contextlib.ExitStack() as stack:
        return [job.wait(check) for job in [*map(stack.enter_context, jobs)]]


def test_the_variable_is_enough_without_hvdrun(cluster):
    source = f"hvd.init(); total({NAME!r}, 100_000); report()"
    with Capture(cluster) as capture:
        results = finish(*[rank(cluster, n, n, source=source, **ON) for n in range(2)])
        streams = capture.streams()
    assert smoke.seen("".join(result.stdout for result in results)) == smoke.expected(1, 1)
    assert seen_in(streams, [NAME.encode(), TOKEN.encode()]) == []
    assert_all_tls(streams, connections=3)


@pytest.mark.parametrize(("asking", "hosts"), [(0, [0, 1]), (1, [0, 1]), (1, [0, 0])])
def test_all_ranks_hear_that_they_disagree(cluster, asking, hosts):
    jobs = [rank(cluster, n, host, HVD_ENCRYPT=int(n == asking)) for n, host in enumerate(hosts)]
    for result in finish(*jobs, check=False):
        expected = rf"rank {asking} on host \w+ has HVD_ENCRYPT=1, but rank {1 - asking} on host"
        assert re.search(expected, result.stderr), result.stderr


def test_a_host_with_another_token_is_told_so(cluster):
    with rank(cluster, 0, 0, **ON) as first:
        [result] = finish(rank(cluster, 1, 1, HVD_JOB_TOKEN=TOKEN[::-1], **ON), check=False)
        assert "HVD_JOB_TOKEN, ~/.hvd/key or the version of hvd differs" in result.stderr
        # It has not harmed the job.
        finish(rank(cluster, 1, 1, **ON))
        first.wait()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"HVD_JOB_TOKEN": "password"}, "HVD_JOB_TOKEN must hold at least 32 random"),
        ({"HVD_JOB_ID": TOKEN, "HVD_JOB_TOKEN": f"job-{TOKEN}"}, "apart from the job's id"),
        ({"HVD_JOB_TOKEN": "", "HOME": "/proc"}, "set HVD_JOB_TOKEN"),
    ],
)
def test_a_token_that_is_no_secret_is_refused(cluster, env, message):
    [result] = finish(rank(cluster, 0, 0, **ON, **env), check=False)
    assert message in result.stderr


@pytest.mark.skipif(not shutil.which("mpirun.mpich"), reason="needs MPICH")
def test_the_token_that_mpirun_has_sent_in_clear_is_not_used(cluster):
    def mpirun(home):
        command = ["mpirun.mpich", "-hosts", "node1,node2", "-np", 2, "env", f"HOME={home}"]
        command = [*cluster.head.enter, *command, *smoke.command()]
        return run_command(command, env=cluster.env | ON, check=False)

    assert "set HVD_JOB_TOKEN" in mpirun("/proc").stderr
    assert smoke.seen(mpirun(cluster.folder).stdout) == smoke.expected(1, 1)


@pytest.mark.parametrize(
    ("variable", "value", "library"),
    [
        ("HOROVOD_CPU_OPERATIONS", "ccl", "oneCCL"),
        ("HVD_TRANSPORT", "gloo", "Gloo"),
        ("HVD_TRANSPORT", "fabric", "libfabric"),
        ("HVD_GPU_ROUTE", "pinned,nccl", "NCCL"),
        ("HVD_GPU_ROUTE", "peer", "NCCL"),
    ],
)
def test_what_can_not_be_encrypted_is_refused_by_name(variable, value, library):
    result = run_command(smoke.command(), env=ON | {variable: value}, check=False)
    assert re.search(f"{variable}.* is refused, because hvd can't encrypt {library}", result.stderr)


def test_python_launchers_take_an_argument():
    def ranks_and_setting():
        hvd.init()
        return allgather_object(hvd.rank()), os.environ["HVD_ENCRYPT"]

    results = horovod.run(ranks_and_setting, num_proc=2, hosts=TWO_HOSTS, encrypt=True)
    assert results == [([0, 1], "1")] * 2


def test_sparks_output_needs_the_jobs_certificate():
    pytest.importorskip("pyspark")
    from horovod.runner.encryption import job_credentials
    from horovod.spark import channel, output

    lines = io.StringIO()
    with output.OutputServer("127.0.0.1", [lines], False, job_credentials(TOKEN)) as server:
        stranger = server.access._replace(key=job_credentials(TOKEN[::-1]))
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"), channel.connect(stranger):
            pass
        assert not server.started.is_set()
        with channel.connect(server.access) as driver:
            driver.send((3, output.STDOUT, "x" * 100_000))
            driver.send((3, output.EXIT, None))
            assert driver.recv() is None
    assert lines.getvalue() == "[3]<stdout>:" + "x" * 100_000


def count_steps():
    """Returns the size and the errors that it has recovered from, once the file `stop` exists."""
    errors = []

    @elastic.run
    def train(state):
        print("recovered" if errors else "trains", "among", hvd.size())
        try:
            while True:
                everyone = allgather_object((state.step, Path("stop").exists(), bytes(200_000)))
                assert {step for step, *_ in everyone} == {state.step}
                if any(stop for _, stop, _ in everyone):
                    return hvd.size(), errors
                state.step += 1
                state.commit()  # It can raise the error too.
                time.sleep(0.05)
        except hvd.HorovodInternalError as error:
            errors.append(str(error))
            raise

    hvd.init()
    return train(elastic.ObjectState(broadcast_object, hvd.rank, step=0))


@pytest.mark.parametrize(
    "fault", ["killed agent", pytest.param("partition", marks=pytest.mark.extended)]
)
def test_an_elastic_job_names_a_lost_host_and_goes_on(cluster, fault):
    options = {"flags": ["--encrypt", "--min-np", 2], "env": {"HVD_TIME_SCALE": 0.4}}
    lost, size = cluster.hosts[2], 2 if fault == "partition" else 3  # An agent is replaced.
    with Capture(cluster) as capture, cluster.start(count_steps, **options) as job:
        job.wait_for_output("trains among 3", 3)
        if fault == "partition":
            lost.partition()
        else:
            os.kill(*lost.pids("hvd-agent"), signal.SIGKILL)
        try:
            job.wait_for_output(f"recovered among {size}", size)
        finally:
            lost.heal()
        (job.folder / "stop").touch()
        result = job.wait()
        streams = capture.streams()
    assert [each for each, _ in result.values] == [size] * size
    assert all("host node3" in errors[0] for _, errors in result.values), result.values
    assert_all_tls(streams, connections=3 + 2 + 1)
    cluster.assert_idle()


def sum_among_many():
    job = abi.Session()
    for count in (1, 300_000):
        assert (job.run(abi.ALLREDUCE, np.ones(count)) == job.size).all()
    job.close()


@pytest.mark.extended
def test_a_tree_of_two_levels():
    run(sum_among_many, hosts=",".join(f"127.0.0.{n}:1" for n in range(1, 13)), env=ON)
