"""--max-restarts and --spares, and the rules that keep a job's state alive without them."""

import os
import re
import signal

import pytest
from counting import (
    PROGRAM,
    THREE_HOSTS,
    TWO_HOSTS,
    finish,
    first_steps,
    kill,
    last_commit,
    pid_of,
)

from harness import run, run_command, start, wait_until
from harness.job import command_line

QUICK = {"HVD_TIME_SCALE": 0.2}
BUG = {"IN_STEP": "if hvd.rank() == 1: raise KeyError(f'a bug in {os.getpid()}')"}


def pids_by_local_rank(job, size, count):
    lines = job.wait_for_output(rf"of {size} at step \d+ local (\d+) .* pid (\d+)", count * size)
    return {int(local): int(pid) for local, pid in lines[(count - 1) * size : count * size]}


@pytest.mark.parametrize("flags", [[], ["--min-np", 3], ["--min-np", 1]], ids=str)
def test_a_lone_hosts_rank_is_replaced_in_its_slot(flags):
    with start(PROGRAM, np=3, flags=["--max-restarts", 2, *flags]) as job:
        for count, victim in enumerate([0, 1], 1):
            before = pids_by_local_rank(job, 3, count)
            job.wait_for_output("committed", job.output.count("committed") + 2)
            committed = last_commit(job.output)
            os.kill(before[victim], signal.SIGKILL)
            after = pids_by_local_rank(job, 3, count + 1)
            assert [after[it] == before[it] for it in range(3)] == [it != victim for it in range(3)]
            assert first_steps(job.output)[-1] >= committed
        assert "replacing it (restart 2 of 2 on its host)" in finish(job).stderr


def test_a_host_is_blacklisted_once_its_restarts_are_used():
    with start(
        PROGRAM, hosts="localhost:1,127.0.0.1:2", flags=["--max-restarts", 1, "--min-np", 1]
    ) as job:
        kill(job, 2, 3)
        kill(job, 2, 3, count=2)
        pid_of(job, 0, 1)
        assert "blacklisting host 127.0.0.1" in finish(job).stderr


def test_ranks_that_die_together_take_one_restart():
    with start(PROGRAM, np=3, flags=["--max-restarts", 1]) as job:
        for pid in list(pids_by_local_rank(job, 3, 1).values())[1:]:
            os.kill(pid, signal.SIGKILL)
        pids_by_local_rank(job, 3, 2)
        assert "starting all ranks again" not in finish(job).stderr


def test_a_stuck_rank_is_killed_and_replaced():
    flags = ["--max-restarts", 1, "--stall-check-shutdown-time-seconds", 1]
    with start(PROGRAM, flags=[*flags, "--stall-check-warning-time-seconds", 1]) as job:
        first, stuck = pid_of(job, 0, 2), pid_of(job, 1, 2)
        os.kill(stuck, signal.SIGSTOP)
        assert pid_of(job, 0, 2, count=2) == first and not command_line(stuck)
        finish(job)


def test_an_agent_is_replaced_once_the_job_has_become_elastic():
    with start(PROGRAM, hosts=TWO_HOSTS, flags=["--max-restarts", 1]) as job:
        pids = pid_of(job, 0, 2), pid_of(job, 1, 2)
        os.kill(job.pids("hvd-agent")[0], signal.SIGKILL)
        assert (pid_of(job, 0, 2, count=2), pid_of(job, 1, 2, count=2)) == pids
        finish(job)


def test_a_dead_ranks_children_go_with_it():
    child = "import subprocess; print('child', subprocess.Popen(['sleep', '600']).pid, os.getpid())"
    with start(PROGRAM, flags=["--max-restarts", 1], env={"BEFORE_INIT": child}) as job:
        victim = pid_of(job, 1, 2)
        orphan = int(job.wait_for_output(rf"child (\d+) {victim}")[0])
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: not command_line(orphan), "the child to end")
        pid_of(job, 1, 2, count=2)
        finish(job)


PLAIN = """
    import os, sys
    {start}
    count, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
    print("start", count, "of", os.environ["TORCHELASTIC_MAX_RESTARTS"], "rank", rank)
    assert "HOROVOD_ELASTIC" not in os.environ
    if rank == "1" and int(count) < 2:
        sys.exit(3)
    {end}
"""
WITH_HVD = {
    "start": "from horovod.common import basics, objects; basics.init()",
    "end": "objects.allgather_object(0)",
}
WITHOUT_HVD = {"start": "import time", "end": "time.sleep(600 * (int(count) < 2))"}


@pytest.mark.parametrize("parts", [WITH_HVD, WITHOUT_HVD], ids=["hvd", "plain"])
def test_any_other_program_starts_again_whole(parts, tmp_path):
    flags = ["--max-restarts", 2, "--output-filename", tmp_path]
    result = run(PLAIN.format(**parts), hosts=TWO_HOSTS, flags=flags)
    assert result.stderr.count("the job failed: rank 1 on host 127.0.0.1 exited with code 3") == 2
    assert "starting all ranks again (restart 2 of 2)" in result.stderr
    starts = re.findall(r"start (\d) of 2", (tmp_path / "rank.1/stdout").read_text())
    assert starts == ["0", "1", "2"]
    assert run(PLAIN.format(**parts), flags=["--max-restarts", 1], check=False).returncode == 1


def test_so_does_one_in_an_elastic_job():
    program = """
        import os
        from horovod.common import basics, objects
        basics.init()
        if basics.rank() == 1 and not os.path.exists("failed"):
            open("failed", "w").close()
            os._exit(3)
        print("sizes", objects.allgather_object(basics.size()))
    """
    result = run(program, hosts=TWO_HOSTS, flags=["--max-restarts", 1, "--min-np", 1])
    assert result.stdout.count("sizes [2, 2]") == 2 and "blacklisting" not in result.stderr


def test_a_signal_restarts_nothing():
    with start(PROGRAM, flags=["--max-restarts", 3]) as job:
        pid_of(job, 1, 2)
        job.send_signal(signal.SIGTERM)
        result = job.wait(check=False)
    assert result.returncode == 128 + signal.SIGTERM and first_steps(result.stdout) == [0]


def test_a_spare_takes_the_slot_without_a_smaller_generation():
    flags = ["--spares", 1, "--max-restarts", 2, "--min-np", 1, "--verbose"]
    with start(
        PROGRAM, np=3, flags=flags, env={"BEFORE_INIT": "print('loads', os.getpid())"}
    ) as job:
        for count in 1, 2:
            job.wait_for_output("a spare is ready", count)
            spare = int(job.wait_for_output(r"loads (\d+)")[-1])
            os.kill(pids_by_local_rank(job, 3, count)[1], signal.SIGKILL)
            assert pids_by_local_rank(job, 3, count + 1)[1] == spare
        assert " of 2 at step" not in finish(job).stdout


def test_a_program_that_is_not_elastic_gets_no_spare():
    program = (
        "import time; from horovod.common import basics; print('up'); basics.init(); time.sleep(1)"
    )
    assert run(program, flags=["--spares", 1]).stdout.count("up") == 2


def test_spares_that_can_not_load_are_given_up():
    env = {"BEFORE_INIT": "os.environ['HOROVOD_RANK']"}
    with start(PROGRAM, flags=["--spares", 1], env=env) as job:
        job.wait_for_output("host localhost gets no more spares")
        kill(job, 1, 2)
        pid_of(job, 1, 2, count=2)
        assert finish(job).stderr.count("KeyError") == 3


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--max-restarts", "-1"], "whole number"),
        (["--spares", "1", "--max-restarts", "0"], "of no use"),
        (["--spares", "1000"], "at most 64"),
        (["--evict-stragglers"], "needs --min-np"),
        (["--guards", "loud"], "warn, error or off"),
        (["--state-dir", ""], "needs a folder"),
        (["--state-interval", "soon"], "a number"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, complaint):
    result = run_command(["hvdrun", "-np", "1", *flags, "true"], check=False)
    assert result.returncode == 2 and complaint in result.stderr


def test_the_last_holders_of_the_state_are_not_dropped():
    with start(PROGRAM, np=3, flags=["--min-np", 1]) as job:
        survivor = pid_of(job, 1, 3)
        kill(job, 0, 3)
        assert pid_of(job, 0, 2) == survivor
        assert "since they alone hold the job's state" in finish(job).stderr


@pytest.mark.parametrize("most", [2, 3])
def test_a_holder_stays_until_the_new_hosts_have_the_state(tmp_path, most):
    def list_hosts(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(tmp_path / "hosts")

    list_hosts("localhost:2")
    flags = ["--host-discovery-script", f"cat {tmp_path}/hosts", "--min-np", 1, "--max-np", most]
    with start(PROGRAM, flags=flags, env=QUICK) as job:
        job.wait_for_output("committed 3")
        list_hosts("127.0.0.1:2")
        job.wait_for_output(r"begins as 0 of 2 .* on 127.0.0.1")
        result = finish(job)
    steps = first_steps(result.stdout)
    assert steps == sorted(steps) and steps[1] >= 3 and "last commit" not in result.stderr
    assert max(map(int, re.findall(r" of (\d) at", result.stdout))) <= most


def test_a_holder_whose_host_comes_back_stays(tmp_path):
    (hosts := tmp_path / "hosts").write_text("localhost:1")
    flags = ["--host-discovery-script", f"cat {hosts}", "--verbose"]
    env = QUICK | {"BEFORE_INIT": "time.sleep(600 * int(os.environ['HVD_NEWCOMER']))"}
    with start(PROGRAM, np=1, flags=flags, env=env) as job:
        holder = pid_of(job, 0, 1)
        hosts.write_text("127.0.0.1:1")
        job.wait_for_output("host 127.0.0.1 is ready")
        hosts.write_text("localhost:1")
        assert pid_of(job, 0, 1, count=2) == holder
        (job.folder / "stop").touch()
        job.wait()


@pytest.mark.parametrize(
    "job",
    [
        {"hosts": THREE_HOSTS, "flags": ["--min-np", 1]},
        {"hosts": "localhost:3", "flags": ["--min-np", 1]},
        {"hosts": "localhost:2", "flags": ["--max-restarts", 2]},
    ],
    ids=["hosts", "one host", "restarts"],
)
def test_an_exception_that_follows_rank_1_fails_the_job(job):
    result = run(PROGRAM, env=BUG, check=False, **job)
    report = result.stderr[result.stderr.index("the job failed") :]
    assert result.returncode == 1 and "starting all ranks again" not in report
    assert "taken for a bug" in report and "KeyError: 'a bug in" in report


def test_different_exceptions_are_taken_for_faults_of_their_hosts():
    step = "if hvd.rank() == 1: raise (KeyError if hvd.size() == 3 else OSError)()"
    env = {"IN_STEP": step, "LAST_STEP": 5}
    result = run(PROGRAM, hosts=THREE_HOSTS, flags=["--min-np", 1], env=env)
    assert result.stderr.count("blacklisting") == 2 and last_commit(result.stdout) == 5


SETS = {"SETS": "[hvd.ProcessSet([0, 2])]"}


def test_a_job_too_small_for_its_process_sets_fails_by_a_rule_that_it_has_stated():
    with start(PROGRAM, hosts=THREE_HOSTS, flags=["--min-np", 1], env=SETS) as job:
        job.wait_for_output("names rank 2, so this elastic job never goes on with fewer than 3")
        kill(job, 1, 3)
        stderr = job.wait(check=False).stderr
    assert "2 workers are left, of the 3 that the job's process sets name" in stderr
    assert stderr.count("blacklisting") == 1 and "ValueError" not in stderr


def test_a_job_with_process_sets_waits_for_a_replacement():
    with start(
        PROGRAM, hosts=THREE_HOSTS, flags=["--min-np", 1, "--max-restarts", 1], env=SETS
    ) as job:
        kill(job, 1, 3)
        pid_of(job, 2, 3, count=2)
        assert " of 2 at step" not in finish(job).stdout


def test_a_set_may_come_to_hold_all_ranks():
    env = {"SETS": "[hvd.ProcessSet([0, 1])]"}
    with start(PROGRAM, hosts=THREE_HOSTS, flags=["--min-np", 1], env=env) as job:
        kill(job, 0, 3)
        pid_of(job, 1, 2)
        finish(job)


def test_the_last_line_says_where_the_time_went():
    env = {"BEFORE_INIT": "time.sleep(int(os.environ['HVD_NEWCOMER']))"}
    with start(PROGRAM, flags=["--max-restarts", 1, "--time-summary"], env=env) as job:
        kill(job, 1, 2)
        pid_of(job, 1, 2, count=2)
        line = finish(job).stderr.splitlines()[-1]
    pattern = (
        r"hvdrun: of (.*) s, (.*)% went to training, (.*)% to waiting .* and (.*)% to recovery"
    )
    seconds, *shares = map(float, re.fullmatch(pattern, line).groups())
    assert sum(shares) == pytest.approx(100, abs=0.2) and min(shares) >= 0
    assert (seconds + 0.05) * shares[2] / 100 > 0.99
