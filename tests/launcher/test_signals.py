"""Signals reach the ranks as they came."""

import os
import signal
import time

import pytest

from harness import smoke, start_command

HOSTS = ["-H", "localhost:2,127.0.0.1:1"]
STUBBORN = "trap 'echo ignored' INT TERM; echo up; while :; do sleep 0.1; done"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"])
def test_ranks_can_save_together_after_a_signal(name):
    source = f"""
        import signal
        got = []
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(each, lambda number, _: got.append(signal.Signals(number).name))
        hvd.init(); total(); print("up")
        while not got: time.sleep(0.02)
        time.sleep({7 if name == "SIGINT" else 0.2})  # Longer than ranks have after a failure.
        print("saved after", *got, total("checkpoint"))
    """
    with start_command(["hvdrun", *HOSTS, *smoke.command(source)]) as job:
        job.wait_for_output("up", 3)
        job.send_signal(signal.Signals[name])
        result = job.wait(check=False)
    assert result.returncode == 128 + signal.Signals[name]
    assert result.stdout.count(f"saved after {name} 6\n") == 3


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2"])
def test_a_users_signal_reaches_each_rank_once_and_stops_nothing(name):
    source = f"""
        import signal, subprocess
        helper, got = subprocess.Popen(["sleep", "120"]), []
        signal.signal(signal.{name}, lambda *_: got.append(1))
        hvd.init(); print("up")
        while not got: time.sleep(0.02)
        print("got", total(), len(got), helper.poll())
    """
    with start_command(["hvdrun", *HOSTS, *smoke.command(source)]) as job:
        job.wait_for_output("up", 3)
        job.send_signal(signal.Signals[name])
        assert job.wait().stdout.count("got 6 1 None\n") == 3


@pytest.mark.parametrize(
    ("flags", "env"), [(["--grace-seconds", 0.5], {}), ([], {"HVD_GRACE_SECONDS": 0.5})]
)
def test_ranks_are_killed_after_the_grace(flags, env):
    # The default grace would outlast the timeout.
    with start_command(
        ["hvdrun", *HOSTS, *flags, "sh", "-c", STUBBORN], env=env, timeout=28
    ) as job:
        job.wait_for_output("up", 3)
        job.send_signal(signal.SIGTERM)
        assert job.wait(check=False).returncode == 128 + signal.SIGTERM


def test_one_ctrl_c_through_a_wrapper_that_passes_it_on_is_no_second_one():
    script = "trap 'sleep 1; echo saved; exit' INT; echo up; while :; do sleep 0.1; done"
    wrapped = ["timeout", "--foreground", 100, "hvdrun", "-np", 1, "sh", "-c", script]
    with start_command(wrapped) as job:
        job.wait_for_output("up")
        os.killpg(job.pid, signal.SIGINT)
        assert "saved" in job.wait(check=False).stdout


def test_a_second_ctrl_c_ends_the_job_at_once():
    with start_command(["hvdrun", *HOSTS, "--grace-seconds", 600, "sh", "-c", STUBBORN]) as job:
        job.wait_for_output("up", 3)
        job.send_signal(signal.SIGINT)
        job.wait_for_output("ignored", 3)
        time.sleep(0.3)
        assert len(job.pids("sh")) >= 3
        job.send_signal(signal.SIGINT)
        assert job.wait(check=False).returncode == 128 + signal.SIGINT
