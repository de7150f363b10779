"""Each fault reaches every survivor under its true name. `./dev bench faults` times them."""

import atexit
import ctypes
import inspect
import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from plain_rank import add_up

from harness import Cluster, abi, run, start
from harness.job import command_line, wait_until
from horovod.common import basics as hvd
from horovod.common.constants import ALLREDUCE, GLOBAL_SET_ID
from horovod.common.runtime import runtime

ONE_HOST = "localhost:3"
TWO_HOSTS = "localhost:2,127.0.0.1:1"
THREE_HOSTS = "localhost:1,127.0.0.1:2,127.0.0.2:1"
SILENCE = 2
IMPATIENT = {"HVD_SILENCE_TIMEOUT_SECONDS": SILENCE}
# For jobs that end with a rank that never exits. The other ranks still get 4 s to report.
SHORT_GRACES = {"HVD_TIME_SCALE": 0.4}


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def stall_flags(warning, shutdown=0):
    prefix = "--stall-check-"
    return [f"{prefix}warning-time-seconds={warning}", f"{prefix}shutdown-time-seconds={shutdown}"]


def ranks_in(message):
    return set(map(int, re.findall(r"rank (\d+)", message)))


def seen_at_the_gradient(report):
    """Ranks of a host that submitted the same share a line."""
    lines = re.findall(r"ranks? (\d)(?:-(\d))? last submitted .*allreduce\.gradient", report)
    return sorted(rank for low, high in lines for rank in range(int(low), int(high or low) + 1))


def train(length=1, ending=None):
    """Returns the error, or None once the file `stop` exists. Rank 2 calls `ending` at step 20."""
    hvd.init()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So that slow ranks still get to report.
    try:
        for step in range(sys.maxsize):
            assert add_up(np.ones(length, np.float32), "gradient")[-1] == hvd.size()
            if add_up(np.array([Path("stop").exists()]), "stop")[0]:
                return None
            if step == 20:
                print(f"rank {hvd.rank()} trains as {os.getpid()}")
                if ending and hvd.rank() == 2:
                    ENDINGS[ending][0]()
            if step % 100 == 0:
                print(f"step {step}")
            time.sleep(0.002)
    except hvd.HorovodInternalError as error:
        print(f"HorovodInternalError: {error}")
        atexit.register(os._exit, 1)
        return str(error)


def wait_for_training(job, size):
    """Returns the pids by rank."""
    return {int(r): int(pid) for r, pid in job.wait_for_output(r"rank (\d+) trains as (\d+)", size)}


def assert_progress(job):
    job.wait_for_output(r"\[0\].*step", len(re.findall(r"\[0\].*step", job.stdout)) + 2)


def finish(job):
    assert_progress(job)
    (job.folder / "stop").touch()
    result = job.wait()
    assert set(result.values) == {None}, result.output
    return result


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def agent_of(job, rank_pid):
    """A rank and its agent are children of the same supervisor."""
    return next(pid for pid in job.pids("hvd-agent") if parent(pid) == parent(rank_pid))


ENDINGS = {
    "crash": (lambda: ctypes.string_at(8), "SIGSEGV"),
    "hard exit": (lambda: os._exit(7), "code 7"),
    "exception": (lambda: 1 / 0, "^Horovod has been shut down"),
    "clean exit": (sys.exit, "^Horovod has been shut down"),
}


@pytest.mark.parametrize(
    ("hosts", "ending"),
    [
        *[(THREE_HOSTS, ending) for ending in ENDINGS],
        (ONE_HOST, "exception"),
        *[extended(ONE_HOST, ending) for ending in ENDINGS if ending != "exception"],
    ],
)
def test_a_rank_that_ends_early_is_named(hosts, ending):
    result = run(train, 1, ending, hosts=hosts, check=False)
    assert len(result.values) == (2 if hosts == ONE_HOST else 3), result.output
    for message in result.values:
        assert re.search(ENDINGS[ending][1], message) and ranks_in(message) == {2}, message
    report = result.stderr.partition("the job failed: ")[2]
    assert report.startswith("rank 2") and result.returncode == 1, result.stderr
    assert 0 in seen_at_the_gradient(report), report


def exit_hard_when_told(ending):
    """Rank 2 calls `ending` once the file `go` exists, while the others wait for it."""
    hvd.init()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    add_up(np.ones(1), "warm-up")
    print(f"rank {hvd.rank()} trains as {os.getpid()}")
    if hvd.rank() == 2:
        wait_until(Path("go").exists, "the file")
        ENDINGS[ending][0]()
    try:
        add_up(np.ones(1), "never")
    except hvd.HorovodInternalError as error:
        print(f"HorovodInternalError: {error}")
        os._exit(1)


@pytest.mark.root
@pytest.mark.parametrize("ending", ["exception", extended("hard exit")])
def test_a_host_that_hears_late_does_not_blame_a_rank_that_was_told_and_exited(ending):
    options = {"hosts": "node1:1,node2:2,node3:1", "env": {"HVD_SILENCE_TIMEOUT_SECONDS": 60}}
    with Cluster(3) as cluster, cluster.start(exit_hard_when_told, ending, **options) as job:
        wait_for_training(job, 4)
        # Only the rendezvous can still tell node3 anything.
        cluster.hosts[2].partition(*cluster.hosts[:2])
        (job.folder / "go").touch()
        result = job.wait(check=False)
    messages = re.findall(r"<stdout>:HorovodInternalError: (.*)", result.stdout)
    assert [*map(ranks_in, messages)] == [{2}] * 3, result.output
    assert result.stderr.partition("the job failed: ")[2].startswith("rank 2"), result.stderr


def reduce_in_three_generations():
    totals = []
    for _ in range(3):
        job = abi.Session()
        totals.append(job.run(abi.ALLREDUCE, np.ones(4, np.float32))[0])
        job.close()
    return totals


@pytest.mark.checkout
def test_an_engine_whose_teardown_hangs_holds_up_neither_the_next_generation_nor_the_exit():
    env = {
        "HVD_TEST_MEMORY": "fake",
        "HVD_CUDA_LIBRARY": abi.FAKE_GPU,
        "HVD_TEST_GPUS": "00",
        "HVD_FAKE_GPU": "stuck-abort",
        "HVD_GPU_ROUTE": "peer",
    }
    result = run(reduce_in_three_generations, hosts="localhost:1,127.0.0.1:1", env=env)
    assert (result.values, result.stderr) == ([[2, 2, 2]] * 2, "")


@pytest.mark.parametrize(
    ("victim", "host", "length"),
    [
        (0, "localhost", 1),
        (2, "127.0.0.1", 3_000_000),
        extended(0, "localhost", 3_000_000),
        extended(2, "127.0.0.1", 1),
    ],
)
def test_a_killed_rank_is_named_and_reported(victim, host, length):
    with start(train, length, hosts=THREE_HOSTS) as job:
        os.kill(wait_for_training(job, 4)[victim], signal.SIGKILL)
        result = job.wait(check=False)
    cause = f"rank {victim} on host {host} was killed by SIGKILL"
    assert len(result.values) == 3 and result.returncode == 1
    assert all(cause in message and ranks_in(message) == {victim} for message in result.values)
    report = result.stderr.partition("the job failed: ")[2]
    assert report.startswith(cause) and len(report.splitlines()) < 30, report
    assert seen_at_the_gradient(report) == [0, 1, 2, 3], report
    assert f"rank {victim} trains as" in report


@pytest.mark.parametrize(
    ("victim", "host", "length"),
    [
        (0, "localhost", 1),
        (1, "127.0.0.1", 3_000_000),
        extended(0, "localhost", 3_000_000),
        extended(1, "127.0.0.1", 1),
    ],
)
def test_a_killed_agent_is_named(victim, host, length):
    with start(train, length, hosts=THREE_HOSTS) as job:
        os.kill(agent_of(job, wait_for_training(job, 4)[victim]), signal.SIGKILL)
        result = job.wait(check=False)
    assert len(result.values) == 4 and result.returncode == 1, result.output
    for message in result.values:
        assert re.findall(r"host (\S+\w)", message)[0] == host and "agent" in message, message
        assert not ranks_in(message)


def test_a_killed_supervisor_is_named_by_its_host():
    with start(train, hosts=THREE_HOSTS) as job:
        os.kill(parent(wait_for_training(job, 4)[3]), signal.SIGKILL)
        for message in job.wait_for_output(r"\[[012]\].*HorovodInternalError: (.*)", 3):
            assert "host 127.0.0.2" in message
        assert job.wait(check=False).returncode == 1


def test_a_frozen_agent_is_a_silent_host():
    with start(train, hosts=THREE_HOSTS, env=IMPATIENT | SHORT_GRACES) as job:
        os.kill(agent_of(job, wait_for_training(job, 4)[3]), signal.SIGSTOP)
        messages = job.wait_for_output(r"\[[012]\]<stdout>:HorovodInternalError: (.*)", 3)
        assert job.wait(check=False).returncode == 1
    assert all(re.findall(r"host (\S+\w)", each)[0] == "127.0.0.2" for each in messages), messages


@pytest.mark.root
@pytest.mark.parametrize(("victim", "only"), [(2, None), extended(0, "in"), extended(1, "out")])
def test_a_host_that_is_cut_off_is_named(victim, only):
    with Cluster(3) as cluster, cluster.start(train, 100_000, env=IMPATIENT) as job:
        wait_for_training(job, 3)
        cluster.hosts[victim].partition(only=only)
        messages = job.wait_for_output(rf"\[[^{victim}]\]<stdout>:HorovodInternalError: (.*)", 2)
        cluster.hosts[victim].heal()
        assert job.wait(check=False).returncode == 1
        cluster.assert_idle()
    assert all(re.findall(r"node\d", each)[0] == f"node{victim + 1}" for each in messages), messages


@pytest.mark.root
@pytest.mark.parametrize("only", ["in", extended("out")])
def test_a_cut_between_two_hosts_that_exchange_no_heartbeats_is_named(only):
    with Cluster(3) as cluster, cluster.start(train, 100_000, env=IMPATIENT) as job:
        wait_for_training(job, 3)
        cluster.hosts[1].partition(cluster.hosts[2], only=only)
        result = job.wait(check=False)
    assert len(result.values) == 3 and result.returncode == 1, result.output
    for message in result.values:
        assert set(re.findall(r"node\d", message)) == {"node2", "node3"}, message


@pytest.mark.parametrize("hosts", [extended(ONE_HOST), TWO_HOSTS])
def test_a_stopped_rank_is_a_warning(hosts):
    with start(train, hosts=hosts, env=IMPATIENT) as job:
        victim = wait_for_training(job, 3)[2]
        os.kill(victim, signal.SIGSTOP)
        (warning, *_) = job.wait_for_output(r".*stopped.*")
        time.sleep(SILENCE + 0.5)
        os.kill(victim, signal.SIGCONT)
        finish(job)
    assert ranks_in(warning) == {2}


@pytest.mark.parametrize(("hosts", "length"), [extended(ONE_HOST, 1), (TWO_HOSTS, 3_000_000)])
def test_the_stall_settings_make_a_stopped_rank_an_error(hosts, length):
    with start(train, length, hosts=hosts, flags=stall_flags(1, 3), env=SHORT_GRACES) as job:
        os.kill(wait_for_training(job, 3)[1], signal.SIGSTOP)
        messages = job.wait_for_output(r"\[[02]\]<stdout>:HorovodInternalError: (.*)", 2)
        assert job.wait(check=False).returncode == 1
    assert all("stalled" in each and ranks_in(each) == {1} for each in messages), messages


def deadlock():
    hvd.init()
    name = "loss" if hvd.rank() == 0 else "accuracy"
    values = np.ones(1)
    runtime.session.run(ALLREDUCE, values, values, name, GLOBAL_SET_ID)


@pytest.mark.parametrize("hosts", ["localhost:2", extended("localhost:1,127.0.0.1:1")])
def test_ranks_blocked_on_different_collectives(hosts):
    lines, first = inspect.getsourcelines(deadlock)
    place = f"{re.escape(__file__)}:{first + len(lines) - 1}"
    with start(deadlock, hosts=hosts, flags=stall_flags(4, 4) if "127" in hosts else []) as job:
        job.wait_for_output(rf"rank 0.*allreduce\.loss.*{place}")
        job.wait_for_output(rf"rank 1.*allreduce\.accuracy.*{place}")
        if "127" in hosts:
            assert "HorovodInternalError" in job.wait(check=False).stderr
        else:
            time.sleep(1)
            assert "Error" not in job.output and command_line(job.pid)


def skip_a_collective(seconds):
    hvd.init()
    add_up(np.ones(1), "warm-up")
    if hvd.rank() == 1:
        time.sleep(seconds)
    return add_up(np.ones(1), "val_loss").item()


def test_a_skipped_collective_is_a_warning_and_then_an_error():
    env = {"HVD_TIME_SCALE": 0.1}  # The only survivor has exited before any grace begins.
    result = run(skip_a_collective, 50, flags=stall_flags(1, 3), env=env, check=False)
    assert re.search(r"Missing ranks:\n.*\b1: \[allreduce\.val_loss\]", result.stderr)
    (error,) = set(re.findall(r"\[0\]<stderr>:\S*HorovodInternalError: (.*)", result.stderr))
    assert "val_loss" in error and "rank 1" in error
    assert result.returncode == 1 and result.seconds < 50


def test_stall_checks_can_be_turned_off():
    env = {
        "HOROVOD_STALL_CHECK_DISABLE": 1,
        "HOROVOD_STALL_CHECK_TIME_SECONDS": 1,
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 1,
    }
    result = run(skip_a_collective, 3, env=env)
    assert (result.values, result.stderr) == ([2, 2], "")


def hold_the_gil():
    hvd.init()
    add_up(np.ones(1), "warm-up")
    if hvd.rank() == 2:
        ctypes.PyDLL(None).sleep(3 * SILENCE)
    return add_up(np.ones(1), "late").item()


def test_a_slow_rank_is_waited_for_in_silence():
    result = run(hold_the_gil, hosts=TWO_HOSTS, env=IMPATIENT)
    assert (result.values, result.stderr) == ([3, 3, 3], "")


def test_a_machine_that_freezes_for_a_while_is_no_failure():
    with start(train, hosts=TWO_HOSTS, env=IMPATIENT) as job:
        wait_for_training(job, 3)
        pids = job.pids()
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(2 * SILENCE)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        finish(job)


@pytest.mark.root
@pytest.mark.extended  # test_remote_hosts.py cuts off all of hvdrun.
def test_a_job_outlives_its_rendezvous():
    with Cluster(2) as cluster, cluster.start(train, env=IMPATIENT) as job:
        wait_for_training(job, 2)
        # The launcher's machine now resets every connection to it but ssh's own.
        cluster.head.shell(
            "echo 'table ip f { chain i { type filter hook input priority 0; "
            "tcp sport != 22 reject with tcp reset; }; }' | nft -f -"
        )
        time.sleep(2 * SILENCE)
        finish(job)
