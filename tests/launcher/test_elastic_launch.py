"""How hvdrun changes an elastic job. The ranks use the runtime, but no framework."""

import os
import re
import signal

import pytest

from harness import Cluster, run_command, start
from harness.job import command_line
from harness.keeper import descendants

TWO_HOSTS = "localhost:1,127.0.0.1:1"
# For jobs in which no rank needs a grace. The discovery script also runs more often.
QUICK = {"HVD_TIME_SCALE": 0.2}
# Sends even the smallest tensors through the back end, and so over all of its connections.
NO_PARCELS = {"HVD_PARCEL_BYTES": 0}
# Counts steps until the file `stop` exists, and says so whenever it starts or resumes.
COUNTER = """
    import os, time
    from horovod.common import basics as hvd, elastic
    from horovod.common.objects import allgather_object, broadcast_object

    @elastic.run
    def train(state):
        host = os.environ["HOROVOD_HOSTNAME"]
        print(f"{host} is {hvd.rank()} of {hvd.size()} pid {os.getpid()} up {os.getppid()}")
        while True:
            steps, stops = zip(*allgather_object((state.step, os.path.exists("stop"))))
            assert len(set(steps)) == 1
            if any(stops):
                return
            state.step += 1
            state.commit()
            time.sleep(0.02)

    hvd.init()
    train(elastic.ObjectState(broadcast_object, hvd.rank, step=0))
"""


@pytest.fixture
def discover(tmp_path):
    def list_hosts(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(tmp_path / "hosts")
        return ["--host-discovery-script", f"cat {tmp_path}/hosts"]

    return list_hosts


def pid_of(job, place):
    return int(job.wait_for_output(rf"{place} pid (\d+)")[0])


def finish(job):
    (job.folder / "stop").touch()
    return job.wait()


def test_the_job_follows_the_discovery_script(discover, tmp_path):
    flags = [*discover("localhost:1"), "--min-np", 1, "--max-np", 3, "--slots-per-host", 4]
    with start(COUNTER, np=2, flags=flags, env=QUICK) as job:
        job.wait_for_output("waiting for 2 slots")
        discover("localhost:2")
        first = pid_of(job, "localhost is 0 of 2")
        (tmp_path / "hosts").unlink()
        job.wait_for_output("No such file.*keeping the present hosts")
        discover("")
        job.wait_for_output("lists no hosts; keeping the present hosts")
        discover("127.0.0.1\nlocalhost:2")
        newcomer = pid_of(job, "127.0.0.1 is 2 of 3")
        assert pid_of(job, "localhost is 0 of 3") == first
        discover("127.0.0.1:1")
        assert pid_of(job, "127.0.0.1 is 0 of 1") == newcomer
        assert "last commit" not in finish(job).stderr


def test_the_job_trains_on_while_a_new_host_loads(discover):
    slow = """
    import os, time
    if os.environ["HOROVOD_HOSTNAME"] != "localhost":
        print("loading")
        while not os.path.exists("loaded"): time.sleep(0.02)
    """
    program = slow + COUNTER.replace("state.commit()", "state.commit(); print('step')")
    with start(program, np=1, flags=discover("localhost:1"), env=QUICK) as job:
        job.wait_for_output("step")
        discover("localhost:1,127.0.0.1:1")
        job.wait_for_output("loading")
        job.wait_for_output("step", job.output.count("step") + 10)
        assert job.output.count("localhost is 0") == 1
        (job.folder / "loaded").touch()
        job.wait_for_output("127.0.0.1 is 1 of 2")
        finish(job)


def test_a_failed_host_is_blacklisted_whole_and_returns_after_its_cooldown():
    flags = ["--min-np", 1, "--blacklist-cooldown-range", 1, 1]
    with start(COUNTER, hosts="localhost:2,127.0.0.1:1", flags=flags) as job:
        survivor = pid_of(job, "127.0.0.1 is 2 of 3")
        os.kill(pid_of(job, "localhost is 0 of 3"), signal.SIGKILL)
        assert pid_of(job, "127.0.0.1 is 0 of 3") == survivor
        assert re.search("rank 0 .*SIGKILL.*blacklisting host localhost", finish(job).stderr)


def test_a_host_leaves_at_a_commit_on_sigterm():
    with start(COUNTER, hosts="localhost:1,127.0.0.1:1", flags=["--min-np", 1]) as job:
        [supervisor] = job.wait_for_output(r"localhost is 0 of 2 pid \d+ up (\d+)")
        os.kill(int(supervisor), signal.SIGTERM)
        job.wait_for_output("127.0.0.1 is 0 of 1")
        assert "last commit" not in finish(job).stderr


def test_a_job_says_that_it_waits_for_more_workers(discover):
    with start(COUNTER, np=2, flags=discover("localhost:2"), env=QUICK) as job:
        job.wait_for_output("is 1 of 2")
        discover("localhost:1")
        job.wait_for_output("1 worker is left, of the 2 that the job needs; waiting up to 600 s")
        discover("localhost:2")
        job.wait_for_output("is 1 of 2", 2)
        finish(job)


@pytest.mark.parametrize("slower", ["localhost", "127.0.0.1"])
def test_the_report_names_a_preemption_that_leaves_too_few(slower):
    # Both ranks call shutdown() for the reset, and neither is to blame for calling it sooner.
    delay = f"""
    import os, time
    from horovod.common import basics
    if os.environ["HOROVOD_HOSTNAME"] == {slower!r}:
        basics.shutdown = lambda real=basics.shutdown: (time.sleep(0.3), real())
    """
    with start(delay + COUNTER, hosts=TWO_HOSTS, flags=["--min-np", 2]) as job:
        [supervisor] = job.wait_for_output(r"localhost is 0 of 2 pid \d+ up (\d+)")
        os.kill(int(supervisor), signal.SIGTERM)
        assert "the job failed: host localhost got SIGTERM" in job.wait(check=False).stderr


def test_a_stuck_rank_is_dropped_and_the_job_may_end_at_once():
    flags = ["--min-np", 1, "--stall-check-shutdown-time-seconds", 2]
    with start(COUNTER, hosts=TWO_HOSTS, flags=flags) as job:
        stuck = pid_of(job, "127.0.0.1 is 1 of 2")
        job.wait_for_output("localhost is 0 of 2")
        os.kill(stuck, signal.SIGSTOP)
        job.wait_for_output("localhost is 0 of 1")
        assert "rank 1 on host 127.0.0.1 did not rejoin" in finish(job).stderr


@pytest.mark.parametrize("slower", [0, 1])
def test_a_rank_that_fails_after_training_fails_the_job(slower):
    ending = f"""
    rank = hvd.rank()
    hvd.shutdown()
    time.sleep(0.5 * (rank == {slower}))
    assert rank != 0, "the disk is full"
    """
    with start(COUNTER + ending, hosts=TWO_HOSTS, flags=["--min-np", 1]) as job:
        (job.folder / "stop").touch()
        result = job.wait(check=False)
    assert result.returncode == 1
    assert "the disk is full" in result.stderr.partition("the job failed: rank 0")[2]


@pytest.mark.root
@pytest.mark.parametrize("ends", [(0, 1), pytest.param((1, 2), marks=pytest.mark.extended)])
def test_one_of_two_hosts_that_can_not_reach_each_other_is_dropped(ends):
    options = {"flags": ["--min-np", 1], "env": {"HVD_SILENCE_TIMEOUT_SECONDS": 1.5}}
    # Only large tensors use every link.
    program = COUNTER.replace("time.sleep(0.02)", "allgather_object(bytes(1 << 20))")
    with Cluster(3) as cluster, cluster.start(program, **options) as job:
        job.wait_for_output("of 3 pid", 3)
        first, second = (cluster.hosts[index] for index in ends)
        second.partition(first)
        job.wait_for_output("of 2 pid", 2)
        blamed = re.findall(r"most errors name host (\w+)", finish(job).stderr)
        assert blamed and set(blamed) <= {first.name, second.name}


FIREWALLS = {
    "inbound": "input priority 0; tcp dport != 22",
    # The host still reaches the launcher's machine, and so the rendezvous.
    "outbound": "output priority 0; ip daddr != {head}",
}


def reject_connections(cluster, bad, direction):
    match = FIREWALLS[direction].format(head=cluster.head.address)
    rule = f"type filter hook {match} tcp flags == syn reject with tcp reset;"
    cluster.hosts[bad].shell(f"echo 'table ip f {{ chain c {{ {rule} }}; }}' | nft -f -")


@pytest.mark.root
@pytest.mark.parametrize(
    ("direction", "bad"),
    [
        ("inbound", 1),
        pytest.param("inbound", 0, marks=pytest.mark.extended),
        pytest.param("inbound", 2, marks=pytest.mark.extended),
        pytest.param("outbound", 1, marks=pytest.mark.extended),
        pytest.param("outbound", 3, marks=pytest.mark.extended),
    ],
)
def test_only_the_host_that_rejects_connections_is_dropped(direction, bad):
    with Cluster(4) as cluster:
        reject_connections(cluster, bad, direction)
        with cluster.start(COUNTER, flags=["--min-np", 1], env=NO_PARCELS) as job:
            job.wait_for_output(r"is 0 of \d pid")
            result = finish(job)
    healthy = {host.name for host in cluster.hosts} - {cluster.hosts[bad].name}
    assert re.findall(r"blacklisting host (\w+)", result.stderr) == [cluster.hosts[bad].name]
    assert set(re.findall(r"(\w+) is \d of 3 pid", result.stdout)) == healthy


@pytest.mark.root
@pytest.mark.extended
@pytest.mark.skipif("CCL_ROOT" not in os.environ, reason="needs oneCCL")
def test_an_error_that_names_no_peer_is_not_held_against_its_reporter():
    """The first host's oneCCL fails three times, and the agents' probes find the firewall."""
    env = NO_PARCELS | {"HOROVOD_CPU_OPERATIONS": "CCL", "FI_PROVIDER": "tcp"}
    with Cluster(4) as cluster, cluster.start(COUNTER, flags=["--min-np", 1], env=env) as job:
        for generation in (1, 2, 3):
            supervisor = job.wait_for_output(r"is 0 of 4 pid \d+ up (\d+)", generation)[-1]
            if generation == 1:
                reject_connections(cluster, 2, "inbound")
            family = {pid: " ".join(command_line(pid)) for pid in descendants(int(supervisor))}
            os.kill(max(pid for pid in family if "hvd-oneccl" in family[pid]), signal.SIGKILL)
        job.wait_for_output(r"is 0 of 3 pid")
        result = finish(job)
    assert re.findall(r"blacklisting host (\w+)", result.stderr) == [cluster.hosts[2].name]


def test_a_killed_agent_is_replaced_and_the_reset_limit_holds():
    flags = ["--min-np", 2, "--reset-limit", 1]
    with start(COUNTER, hosts="localhost:1,127.0.0.1:1", flags=flags) as job:
        for starts in (2, 4):
            pids = job.wait_for_output(r"of 2 pid (\d+)", starts)
            os.kill(job.pids("hvd-agent")[0], signal.SIGKILL)
        result = job.wait(check=False)
    assert len(set(pids)) == 2
    assert result.returncode == 1
    assert "exceeded its reset limit of 1" in result.stderr.partition("the job failed")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host-discovery-script", "echo no >&2; exit 3"], "failed: it exited with code 3: no"),
        (["--host-discovery-script", "echo localhost:x"], "line 1: 'x' is not a number"),
        (["--host-discovery-script", "true", "--elastic-timeout", 1], "only 0 of the 2 slots"),
        (["--host-discovery-script", "echo localhost:2"], "0 workers are left"),
        (["-H", "localhost,127.0.0.1", "--min-np", 2], "of the 2 that the job needs"),
    ],
)
def test_a_job_that_can_not_go_on_fails(flags, message):
    script = "[ $HOROVOD_RANK != 0 ] && sleep 120"
    result = run_command(["hvdrun", "-np", 2, *flags, "sh", "-c", script], env=QUICK, check=False)
    assert result.returncode == 1
    assert message in result.stderr
