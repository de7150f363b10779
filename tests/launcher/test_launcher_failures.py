"""What hvdrun makes of ranks that have met. They use the runtime, but no framework."""

import sys

import pytest

from harness import run, run_command, start

HOSTS = "localhost:1,127.0.0.1:1"
PRELUDE = """
import os, sys, time
from horovod.common import basics as hvd
from horovod.common.objects import allgather_object
"""


@pytest.mark.parametrize("interfaces", ["lo", "nosuch0,lo"])
def test_the_first_interface_that_exists_is_used(interfaces):
    script = PRELUDE + "hvd.init(); print(allgather_object(hvd.rank()))"
    result = run(script, hosts=HOSTS, flags=["--network-interface", interfaces])
    assert result.stdout.count("[0, 1]") == 2


def test_an_interface_that_does_not_exist_is_named():
    result = run("", hosts=HOSTS, flags=["--network-interface", "nosuch0"], check=False)
    assert result.returncode == 1
    assert "no network interface named nosuch0" in result.stderr


def test_a_rank_that_never_calls_init_fails_the_others():
    script = PRELUDE + "if os.environ['HOROVOD_RANK'] == '0': hvd.init()"
    result = run(script, hosts=HOSTS, check=False)
    assert result.returncode == 1
    assert "rank 1 on host 127.0.0.1 exited with code 0" in result.stderr


@pytest.mark.parametrize(
    ("fault", "end"),
    [("os.kill(os.getpid(), 9)", "was killed by SIGKILL"), ("1 / 0", "exited with code 1")],
)
def test_the_report_names_the_culprit(fault, end):
    script = f"""{PRELUDE}
hvd.init()
allgather_object(0, "warm_up")
if hvd.rank() == 1:
    print("last words")
    {fault}
allgather_object(0, "never")
"""
    result = run(script, hosts=HOSTS, check=False)
    report = result.stderr.partition("hvdrun: the job failed: ")[2]
    assert result.returncode == 1
    assert report.startswith("rank 1 on host 127.0.0.1")
    assert f"rank 1 on host 127.0.0.1 {end}" in report
    assert "Last output of rank 1:\n    last words" in report
    assert "rank 0 on host localhost exited" not in report
    if "kill" in fault:
        assert "warm_up" in report


def test_survivors_that_handle_the_error_and_exit_first_are_not_blamed():
    script = f"""
import atexit, time
atexit.register(lambda: time.sleep(0.5 * (os.environ["HOROVOD_RANK"] == "1")))
{PRELUDE}
hvd.init()
1 / (1 - hvd.rank())
try:
    allgather_object(0)
except Exception:
    sys.exit(3)
"""
    report = run(script, hosts=HOSTS, check=False).stderr.partition("the job failed: ")[2]
    assert report.startswith("rank 1 on host 127.0.0.1 exited with code 1")
    assert "ZeroDivisionError" in report


@pytest.mark.parametrize("told", [False, True])
def test_what_a_rank_prints_does_not_decide_the_blame(told):
    # Rank 0 exits with 0. That is the cause only if rank 1 still needed it.
    script = f"""{PRELUDE}
hvd.init()
if hvd.rank() == 1:
    if {told}:
        try:
            allgather_object(0)
        except Exception:
            os._exit(3)
    while not os.path.exists("done"):
        time.sleep(0.02)
    sys.exit("this is no HorovodInternalError")
hvd.shutdown()
open("done", "w").close()
"""
    report = run(script, hosts=HOSTS, check=False).stderr.partition("the job failed: ")[2]
    early = "rank 0 on host localhost exited with code 0 before the others were done"
    assert report.startswith(early if told else "rank 1 on host 127.0.0.1 exited with code 1")


@pytest.mark.parametrize("scale", ["0", "2", "fast"])
def test_a_wrong_time_scale_is_refused(scale):
    result = run_command(["hvdrun", "-np", 1, "true"], env={"HVD_TIME_SCALE": scale}, check=False)
    assert result.returncode == 2 and f'HVD_TIME_SCALE is "{scale}"' in result.stderr


def test_a_rank_that_shuts_down_to_start_again_is_not_blamed():
    script = f"""{PRELUDE}
hvd.init()
if hvd.rank() == 1:
    try:
        allgather_object(0)
    except Exception:
        pass
    1 / 0
hvd.shutdown()
hvd.init()
"""
    report = run(script, hosts=HOSTS, check=False).stderr.partition("the job failed: ")[2]
    assert report.startswith("rank 1 on host 127.0.0.1 exited with code 1")
    assert "ZeroDivisionError" in report


def test_a_rank_that_is_late_for_init_is_named():
    script = f"""{PRELUDE}
import time
while os.environ["HOROVOD_RANK"] == "1" and not os.path.exists("go"):
    time.sleep(0.02)
hvd.init()
"""
    with start(script, hosts=HOSTS, flags=["--stall-check-warning-time-seconds", 1]) as job:
        job.wait_for_output(r"waited \d+ s in init\(\) for rank 1 on host 127.0.0.1")
        (job.folder / "go").touch()
        job.wait()


def test_a_script_runs_one_program_after_another():
    program = PRELUDE + "hvd.init(); print(allgather_object(hvd.rank()))"
    twice = ["sh", "-c", '"$0" -c "$1" && "$0" -c "$1"', sys.executable, program]
    assert run_command(["hvdrun", "-H", HOSTS, *twice]).stdout.count("[0, 1]") == 4
