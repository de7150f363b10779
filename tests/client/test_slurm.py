"""A real Slurm with two nodes, and no ssh, so hvdrun must reach them through srun."""

import contextlib
import re
import shutil
import subprocess
import sys
import time

import pytest

from harness import Cluster, run_command, smoke, start_command, wait_until
from harness.terminal import Terminal

pytestmark = [
    pytest.mark.root,
    pytest.mark.skipif(not shutil.which("slurmd"), reason="needs Slurm"),
]

CONFIG = """ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """Runs a command on the login machine."""
    with Cluster(2) as cluster, contextlib.ExitStack() as stack:
        folder = cluster.folder
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "bin/ssh").write_text("#!/bin/sh\necho no ssh here >&2; exit 255")
        env = {**cluster.env, "SLURM_CONF": folder / "slurm.conf", "HOME": folder}

        def serve(machine, *words):
            stack.enter_context(start_command([*machine.enter, *words], env=env, timeout=3600))

        def run(*words, **options):
            return run_command([*cluster.head.enter, *words], env=env, **options)

        subprocess.run(["/usr/sbin/mungekey", "-ck", folder / "munge.key"], check=True)
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={folder}/munge.{ending}" for flag, ending in files.items()]
        serve(cluster.head, "/usr/sbin/munged", "--foreground", "--force", *flags)
        wait_until((folder / "munge.sock").exists, "munged")
        serve(cluster.head, "slurmctld", "-D")
        for host in cluster.hosts:
            serve(host, "slurmd", "-D")
        wait_until(lambda: run("sinfo", "-ho", "%t %D", check=False).stdout == "idle 2\n", "Slurm")
        run.enter, run.env = cluster.head.enter, env
        yield run


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [(["-N1", "-n2"], [2]), (["-N2", "-n3"], [2, 1]), (["-N2", "-n2", "--mpi=pmi2"], [1, 1])],
)
def test_srun(slurm, flags, sizes):
    assert smoke.seen(slurm("srun", *flags, *smoke.command()).stdout) == smoke.expected(*sizes)


def test_ranks_may_alternate_between_nodes(slurm):
    output = slurm("srun", "-N2", "-n4", "--distribution=cyclic", *smoke.command()).stdout
    assert smoke.seen(output) == [(rank, 4, rank // 2, 2, 10) for rank in range(4)]


def test_a_dead_rank_ends_the_step(slurm, tmp_path):
    # When a signal has ended a task, srun may quit before it has relayed the others' last output.
    source = "sys.stderr = open(sys.argv[1], 'a', buffering=1)\n"
    source += "hvd.init(); total(); hvd.rank() and os.kill(os.getpid(), 9); total()"
    slurm("srun", "-N2", "-n2", *smoke.command(source), tmp_path / "errors", check=False)
    assert "rank 1 on host node2 was killed by SIGKILL" in (tmp_path / "errors").read_text()


def test_the_batch_script(slurm, checkout, tmp_path):
    script = checkout / "deploy/slurm/train.sbatch"
    slurm("sbatch", "--wait", "-o", tmp_path / "out", script, *smoke.command())
    assert smoke.seen((tmp_path / "out").read_text()) == smoke.expected(2, 2)


def test_in_a_batch_script_hvdrun_needs_no_flags_and_a_bare_program_is_alone(slurm, tmp_path):
    (tmp_path / "job").write_text('#!/bin/sh\nhvdrun "$@" && "$@"')
    words = ["-N2", "-n3", "-o", tmp_path / "out", tmp_path / "job", *smoke.command()]
    slurm("sbatch", "--wait", *words, check=False)
    output = (tmp_path / "out").read_text()
    assert smoke.seen(output) == sorted(smoke.expected(2, 1) + smoke.expected(1)), output


def test_hvdrun_from_salloc_carries_any_bytes_and_reports_failures(slurm):
    script = r"printf '\r\n\3\4\377%s\n' $SLURMD_NODENAME; [ $HOROVOD_RANK = 0 ]"
    result = slurm("salloc", "-N2", "-n2", "hvdrun", "sh", "-c", script, check=False)
    assert "[1]<stdout>:\r\n[1]<stdout>:\3\4\ufffdnode2\n" in result.stdout
    assert "the job failed: rank 1 on host node2 exited with code 1" in result.stderr


def test_without_a_number_of_tasks_ranks_are_spread_over_the_nodes(slurm):
    result = slurm("salloc", "-N2", "--exclusive", "hvdrun", "-np", 4, *smoke.command())
    assert smoke.seen(result.stdout) == smoke.expected(2, 2)


def test_a_command_in_sruns_interactive_shell_is_alone_and_a_task_is_not(slurm, tmp_path):
    (tmp_path / "rank.py").write_text(smoke.command()[-1])
    rank = f"{sys.executable} {tmp_path}/rank.py"
    srun = [*slurm.enter, "srun", "-N1", "-n2", "--pty"]
    with Terminal([*srun, "bash", "--norc"], env=slurm.env | {"PS1": "ready> "}) as terminal:
        terminal.wait_for("ready>")
        terminal.type(f"{rank}; exit\n")
        assert smoke.seen("".join(terminal.wait_for(" sum "))) == smoke.expected(1)
        terminal.job.wait()
    with Terminal([*srun, "sh", "-c", f"timeout 60 {rank}; true"], env=slurm.env) as terminal:
        assert smoke.expected(2)[0] in smoke.seen("".join(terminal.wait_for("place 0")))
        terminal.job.wait()


def test_the_signal_ahead_of_a_time_limit_reaches_ranks_on_all_nodes(slurm, tmp_path):
    source = """
        import signal
        got = []
        signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
        hvd.init(); total()
        hvd.rank() or os.system("scancel --batch --signal=USR1 $SLURM_JOB_ID")
        while not got: time.sleep(0.02)
        report()
    """
    (tmp_path / "job").write_text('#!/bin/sh\nexec hvdrun "$@"')
    words = ["-N2", "-n2", "-o", tmp_path / "out", tmp_path / "job", *smoke.command(source)]
    slurm("sbatch", "--wait", *words)
    assert smoke.seen((tmp_path / "out").read_text()) == smoke.expected(1, 1)


def test_a_requeued_job_resumes_from_its_last_commit(slurm, checkout, tmp_path):
    script, out = checkout / "deploy/slurm/resuming.sbatch", tmp_path / "out"
    program = checkout / "tests/deploy/guest/resuming_rank.py"
    words = ["--parsable", "-D", tmp_path, "-o", out, script, sys.executable, program]
    job = slurm("sbatch", *words).stdout.strip()
    wait_until(lambda: out.exists() and "has committed 3" in out.read_text(), "three commits")
    slurm("scontrol", "requeue", job)

    def has_resumed():
        # Slurm holds a requeued job back for two minutes.
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
        time.sleep(0.5)
        return re.findall(r"resumed at (\d+)", out.read_text())

    resumed = int(wait_until(has_resumed, "the second run")[0])
    before = out.read_text().split("resuming from commit")[0]
    assert resumed >= max(map(int, re.findall(r"has committed (\d+)", before))) >= 3
    wait_until(lambda: not slurm("squeue", "-h").stdout, "the job to end")
