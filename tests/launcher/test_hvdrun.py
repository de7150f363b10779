"""Placement, output and endings on one machine. The ranks are shells."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import run, run_command, smoke, start_command
from harness.job import command_line, environment

TWO_HOSTS = ["-np", 3, "-H", "localhost:2,127.0.0.1:1"]
# Each rank has a child, and a grandchild that has left its session and lost its parent.
FAMILY = "sleep 120 & (setsid sleep 120 &); echo up; "


def hvdrun(*words, **options):
    return run_command(["hvdrun", *words], **options)


def lines(text):
    return sorted(text.splitlines())


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_ranks_fill_hosts_in_order():
    names = "HOSTNAME RANK SIZE LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE"
    show = "echo " + " ".join(f"$HOROVOD_{name}" for name in names.split())
    result = hvdrun("-np", 3, "-H", "localhost:2,127.0.0.1:4", "sh", "-c", show)
    assert lines(result.stdout) == [
        "[0]<stdout>:localhost 0 3 0 2 0 2",
        "[1]<stdout>:localhost 1 3 1 2 0 1",
        "[2]<stdout>:127.0.0.1 2 3 0 1 1 2",
    ]
    assert result.stderr == ""


@pytest.mark.parametrize(
    "text",
    [
        "# mine\r\n\r\nlocalhost slots=2 max_slots=4\r\n",
        "localhost:2",
        "localhost\nlocalhost\n",
    ],
)
def test_host_files(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    result = hvdrun("-hostfile", tmp_path / "hosts", "printenv", "HOROVOD_SIZE")
    assert lines(result.stdout) == ["[0]<stdout>:2", "[1]<stdout>:2"]


def test_misuse_starts_nothing(tmp_path):
    (tmp_path / "hosts").write_text("localhost\nlocalhost slots=x\n")
    for flags, message in [
        (["-np", 3, "-H", "localhost:2"], "the hosts have 2 slots"),
        (["--hostfile", "hosts"], "hosts: line 2:"),
    ]:
        result = hvdrun(*flags, "touch", "ran", cwd=tmp_path, check=False)
        assert (result.returncode, result.stdout) == (2, "")
        assert message in result.stderr
    assert not (tmp_path / "ran").exists()


def test_output_that_a_full_disk_loses_is_reported():
    def into_full_disk(redirection, *words):
        return run_command(["sh", "-c", f'"$@" {redirection}/dev/full', "sh", *words], check=False)

    job = ["hvdrun", "-np", 1, "sh", "-c", "echo one; echo two; echo three >&2"]
    result = into_full_disk(">", *job)
    assert result.returncode == 0
    assert result.stderr.count("can't write to stdout: No space left on device") == 1
    assert f"{2 * len('[0]<stdout>:one ')} bytes of stdout were lost" in result.stderr
    assert "can't write to stderr: No space left" in into_full_disk("2>", *job).stdout
    for command in (["hvdrun", "--list-hosts"], ["hvdrun", "--help"], ["hvdctl", "status"]):
        result = into_full_disk(">", *command)
        assert result.returncode == 1
        assert f"{command[0]}: can't write to stdout: No space left" in result.stderr


def test_a_bad_setting_is_named_with_its_file_and_key(tmp_path):
    (tmp_path / "c.yaml").write_text("logging: {level: info}\n---\nparams:\n  cache_capacity: x\n")
    result = hvdrun("-np", 1, "--config-file=~/c.yaml", "true", env={"HOME": tmp_path}, check=False)
    assert result.returncode == 2
    assert f"{tmp_path}/c.yaml: line 4: params.cache_capacity must be a whole" in result.stderr


def test_config_file_reaches_ranks_and_the_token_stays_off_command_lines(tmp_path):
    (tmp_path / "c.yaml").write_text("params:\n  fusion_threshold_mb: 2\n  typo: 1\n")
    show = "echo $HOROVOD_FUSION_THRESHOLD $HVD_JOB_TOKEN $HOROVOD_GLOO_RENDEZVOUS_PORT; sleep 120"
    command = ["hvdrun", "-np", 1, "--verbose", "--config-file", tmp_path / "c.yaml"]
    with start_command([*command, "sh", "-c", show]) as job:
        [(token, port)] = job.wait_for_output(r":2097152 (\w{64}) (\d+)")
        assert "unknown keys: params.typo" in job.stderr
        assert token not in job.stderr
        assert all(token not in " ".join(command_line(pid)) for pid in job.pids())
        tables = "".join(path.read_text() for path in Path(f"/proc/{job.pid}/net").glob("tcp*"))
        listeners = re.findall(rf" (\w+):{int(port):04X} \w+:0000 0A ", tables)
        assert listeners and all(address.endswith("0100007F") for address in listeners)


# Each of horovodrun's tuning flags, and what a rank finds in HOROVOD_*.
TUNING = {
    "--start-timeout 99": "START_TIMEOUT=99",
    "--fusion-threshold-mb 0.5": "FUSION_THRESHOLD=524288",
    "--cycle-time-ms 2.5": "CYCLE_TIME=2.5",
    "--cache-capacity 0": "CACHE_CAPACITY=0",
    "--hierarchical-allreduce": "HIERARCHICAL_ALLREDUCE=1",
    "--no-hierarchical-allgather": "HIERARCHICAL_ALLGATHER=0",
    "--torus-allreduce": "TORUS_ALLREDUCE=1",
    "--autotune": "AUTOTUNE=1",
    "--autotune-log-file a.csv": "AUTOTUNE_LOG=a.csv",
    "--autotune-warmup-samples 1": "AUTOTUNE_WARMUP_SAMPLES=1",
    "--autotune-steps-per-sample 2": "AUTOTUNE_STEPS_PER_SAMPLE=2",
    "--autotune-bayes-opt-max-samples 3": "AUTOTUNE_BAYES_OPT_MAX_SAMPLES=3",
    "--autotune-gaussian-process-noise 0.2": "AUTOTUNE_GAUSSIAN_PROCESS_NOISE=0.2",
    "--elastic-timeout 50": "ELASTIC_TIMEOUT=50",
    "--timeline-filename t.json": "TIMELINE=t.json",
    "--timeline-mark-cycles": "TIMELINE_MARK_CYCLES=1",
    "--no-stall-check": "STALL_CHECK_DISABLE=1",
    "--stall-check-warning-time-seconds 7": "STALL_CHECK_TIME_SECONDS=7",
    "--stall-check-shutdown-time-seconds 8": "STALL_SHUTDOWN_TIME_SECONDS=8",
    "--mpi-threads-disable": "MPI_THREADS_DISABLE=1",
    "--num-nccl-streams 2": "NUM_NCCL_STREAMS=2",
    "--thread-affinity 0": "THREAD_AFFINITY=0",
    "--gloo-timeout-seconds 40": "GLOO_TIMEOUT_SECONDS=40",
    "--log-level error": "LOG_LEVEL=ERROR",
    "--log-hide-timestamp": "LOG_HIDE_TIME=1",
}


def test_a_job_runs_with_every_flag_of_horovodrun():
    others = "--tcp --jsrun --binding-args=none --disable-cache --reset-limit 3"
    program = smoke.command("hvd.init(); report(); os.system('env')")
    result = run_command(["horovodrun", "-np", 2, *" ".join([*TUNING, others]).split(), *program])
    assert smoke.seen(result.stdout) == smoke.expected(2)
    for assignment in [*(f"HOROVOD_{it}" for it in TUNING.values()), "NCCL_IB_DISABLE=1"]:
        assert f"[1]<stdout>:{assignment}\n" in result.stdout
    [note] = result.stderr.splitlines()
    assert note.startswith("hvdrun: ignoring") and "--binding-args" in note


def test_ranks_share_the_cores_unless_told_otherwise():
    show = ["sh", "-c", "echo $OMP_NUM_THREADS"]
    unset = {"OMP_NUM_THREADS": None}
    pinned = ["taskset", "-c", min(os.sched_getaffinity(0)), "hvdrun"]
    assert run_command([*pinned, *TWO_HOSTS, *show], env=unset).stdout.count(":1\n") == 3
    assert hvdrun("-np", 2, *show, env={"OMP_NUM_THREADS": 5}).stdout.count(":5\n") == 2
    assert hvdrun("-np", 1, *show, env=unset).stdout == "[0]<stdout>:\n"


def test_lines_are_prefixed_and_copied(tmp_path):
    script = r"printf 'a\rb\r\nc'; sleep 0.1; printf 'd\n\377'; echo oops >&2"
    result = hvdrun("-np", 1, "--output-filename", tmp_path / "out", "sh", "-c", script)
    expected = b"[0]<stdout>:a\r[0]<stdout>:b\r\n[0]<stdout>:cd\n[0]<stdout>:\xff\n"
    assert result.stdout == expected.decode(errors="replace")
    assert (tmp_path / "out/rank.0/stdout").read_bytes() == expected
    assert result.stderr == (tmp_path / "out/rank.0/stderr").read_text() == "[0]<stderr>:oops\n"


def test_timestamps_and_padded_folders(tmp_path):
    result = hvdrun("-np", 11, "-prefix-timestamp", "--output-filename", tmp_path, "echo", "x")
    stamped = r"^\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}\[\d+\]<stdout>:x$"
    assert len(re.findall(stamped, result.stdout, re.MULTILINE)) == 11
    assert sorted(os.listdir(tmp_path)) == [f"rank.{rank:02}" for rank in range(11)]


def test_floods_of_output_arrive_whole_and_in_order():
    output = hvdrun(*TWO_HOSTS, "seq", 50000).stdout
    for rank in range(3):
        assert re.findall(rf"\[{rank}\]<stdout>:(.*)", output) == [*map(str, range(1, 50001))]


def test_a_closed_pipe_ends_the_job():
    result = run_command(["sh", "-c", "hvdrun -np 1 yes | head -n 1"])
    assert result.stdout == "[0]<stdout>:y\n"


def test_one_failure_stops_the_rest_with_a_report():
    script = FAMILY + "[ $HOROVOD_RANK = 2 ] && echo bad batch && exit 7; sleep 120"
    result = hvdrun(*TWO_HOSTS, "sh", "-c", script, check=False)
    assert result.returncode == 1
    assert result.stderr == (
        "hvdrun: the job failed: rank 2 on host 127.0.0.1 exited with code 7\n"
        "  Last output of rank 2:\n    up\n    bad batch\n"
    )


def test_a_missing_program_is_named():
    result = hvdrun("-np", 1, "no-such-program", check=False)
    assert result.returncode == 1
    assert "can't run no-such-program: No such file" in result.stderr


def test_success_leaves_no_children():
    assert hvdrun(*TWO_HOSTS, "sh", "-c", FAMILY).stdout.count("up") == 3


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_nothing_outlives_the_launcher(name):
    script = "trap 'echo saved; exit' INT TERM; " + FAMILY + "wait"
    with start_command(["hvdrun", *TWO_HOSTS, "sh", "-c", script]) as job:
        job.wait_for_pids("sleep", 6)
        job.send_signal(number := signal.Signals[name])
        result = job.wait(check=False)
    if name == "SIGKILL":
        assert "the launcher was killed" in result.stderr
    else:
        assert result.returncode == 128 + number
        assert result.stdout.count("saved") == 3


@pytest.mark.parametrize("victim", ["supervisor", "keeper", "agent"])
def test_nothing_outlives_a_killed_part(victim):
    with start_command(["hvdrun", "-np", 1, "sh", "-c", FAMILY + "wait"]) as job:
        job.wait_for_pids("sleep", 2)
        supervisor = parent_of(agent := job.pids("hvd-agent")[0])
        pids = {"agent": agent, "supervisor": supervisor, "keeper": parent_of(supervisor)}
        os.kill(pids[victim], signal.SIGKILL)
        result = job.wait(check=False)
    assert result.returncode == 1
    assert re.search("the job failed: host localhost: .*(killed by SIGKILL|stopped)", result.stderr)


@pytest.mark.parametrize("killed", [False, True])
def test_mps_lasts_as_long_as_the_job(tmp_path, killed):
    """The real daemon needs a GPU. This one detaches as it does, but ignores `quit`."""
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(
        f"""#!/bin/sh
        echo "$1$(cat) $CUDA_VISIBLE_DEVICES $CUDA_MPS_PIPE_DIRECTORY" >> {tmp_path}/calls
        [ "$1" != -d ] || setsid sleep 120 &"""
    )
    control.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{environment()['PATH']}", "CUDA_VISIBLE_DEVICES": "5,3"}
    script = "cd $CUDA_MPS_LOG_DIRECTORY && echo $CUDA_VISIBLE_DEVICES $CUDA_MPS_PIPE_DIRECTORY"
    script += "; sleep 120" * killed
    with start_command(["hvdrun", "-np", 2, "--mps", "sh", "-c", script], env=env) as job:
        [pipe] = set(job.wait_for_output(":0,1 (/.*)", 2))
        if killed:
            job.send_signal(signal.SIGKILL)
        job.wait(check=not killed)
    assert (tmp_path / "calls").read_text() == f"-d 5,3 {pipe}\nquit 5,3 {pipe}\n"
    assert not Path(pipe).parent.exists()


def test_questions_need_no_job():
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", hvdrun("-v").stdout)
    assert "--host-discovery-script" in hvdrun("--help").stdout
    build = hvdrun("-cb").stdout
    assert "Available Controllers:\n    [ ] MPI\n    [X] Gloo\n" in build
    assert "[X] PyTorch" in build


def session_and_group():
    return os.getsid(0), os.getpgid(0) == os.getpid()


def test_ranks_share_a_session_so_that_they_can_yield_to_each_other():
    (first, leads), second = run(session_and_group, hosts="localhost:2").values
    assert leads and second == (first, True)
