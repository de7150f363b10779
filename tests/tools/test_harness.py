"""Every other test trusts the harness to notice a hang, a leftover or a failure on one rank."""

import os

import pytest

from harness import Cluster, run_command, start_command
from harness import job as job_module


def test_a_command_that_hangs_fails_and_is_killed():
    with start_command(["sleep", "100"], timeout=0.2) as job:
        with pytest.raises(AssertionError, match="still ran"):
            job.wait()
        assert job.wait_for_pids("sleep") == [job.pid]
    assert not os.path.exists(f"/proc/{job.pid}")


@pytest.mark.parametrize("script", ["setsid -f env -i sleep 100", "touch $TMPDIR/hvd.sock"])
def test_leftovers_are_found(script, monkeypatch):
    monkeypatch.setattr(job_module, "EXIT_GRACE", 0.5)
    with pytest.raises(AssertionError, match="left behind"):
        run_command(["sh", "-c", script])


def test_exit_codes_and_signals_are_reported():
    assert run_command(["sh", "-c", "exit 7"], check=False).returncode == 7
    assert run_command(["sh", "-c", "kill -PIPE $$"], check=False).returncode == -13


@pytest.mark.root
def test_hosts_are_reached_by_ssh_until_partitioned():
    with Cluster(2, rate="1gbit") as cluster:

        def ask(host, seconds=60):
            ssh = ["ssh", f"-oConnectTimeout={seconds}", host.name, "hostname"]
            return run_command([*cluster.head.enter, *ssh], env=cluster.env, check=False)

        first, second = cluster.hosts
        first.partition()
        assert "timed out" in ask(first, seconds=1).stderr
        assert ask(second).stdout == "node2\n"
        first.heal()
        assert ask(first).stdout == "node1\n"
        assert first.sent_bytes() > 1000
        cluster.assert_idle()
