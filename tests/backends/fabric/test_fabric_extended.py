"""libfabric's slow cases on tcp, and real verbs on Soft-RoCE in an emulated machine."""

import os
import re
import shlex
import sys

import pytest

from harness import guest, run_command, smoke
from harness.job import TESTS

PROGRAM = TESTS.parent / "bazel-bin/tests/backends/fabric/fabric_test"
CCL_ROOT = os.environ.get("CCL_ROOT")
pytestmark = [pytest.mark.extended, pytest.mark.checkout]

TWO_HOSTS = ["-H", "localhost:1,127.0.0.1:1"]
JOB = shlex.join(["hvdrun", *TWO_HOSTS, *smoke.command("hvd.init(); print(total(count=1 << 20))")])
FAULTS = f"{TESTS}/faults/test_fabric_faults.py -k 'killed_rank or killed_agent'"
STEPS = {
    "transport": f"{PROGRAM.resolve()} --use-colour no '[verbs]'",
    "faults": f"{sys.executable} -m pytest -q --color=no -p no:cacheprovider {FAULTS}",
    # With no provider named, so that hvd has to find the device.
    "doctor": "env -u FI_PROVIDER HVD_TRANSPORT=fabric hvdctl doctor " + shlex.join(TWO_HOSTS),
}
if CCL_ROOT:
    # The libfabric that comes with oneCCL can't connect on this device, so it gets the host's.
    LIBFABRIC = "CCL_OFI_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu/libfabric.so.1"
    ONECCL = f"CCL_ROOT={CCL_ROOT} HOROVOD_CPU_OPERATIONS=CCL CCL_LOG_LEVEL=info {LIBFABRIC}"
    STEPS["oneccl"] = f"{ONECCL} {JOB}"


def test_the_slow_cases_on_tcp():
    run_command([PROGRAM, "[extended]"], timeout=600)


@pytest.fixture(scope="module")
def on_soft_roce():
    """Runs all steps in one boot. Gives a function that returns a successful step's output."""
    if not guest.AVAILABLE:
        pytest.skip("needs the [extended] packages, which ./dev test --extended installs")
    script = "".join(
        f'echo "<{name}>"; {command} 2>&1 | cat; echo "</{name} ${{PIPESTATUS[0]}}>"\n'
        for name, command in STEPS.items()
    )
    # Soft-RoCE's queues are too short for libfabric's default number of peers.
    env = {"FI_PROVIDER": "verbs", "FI_UNIVERSE_SIZE": 8, "HVD_SILENCE_TIMEOUT_SECONDS": 60}
    folders = [PROGRAM.parent, CCL_ROOT]
    console = guest.run(script, env=env, folders=folders, timeout=1200).stdout

    def output_of(name):
        step = re.search(rf"<{name}>\n(.*)</{name} 0>", console, re.DOTALL)
        assert step, console
        return step[1]

    return output_of


def test_the_transport_conforms_over_verbs(on_soft_roce):
    assert "All tests passed" in on_soft_roce("transport")


def test_faults_are_named_over_verbs(on_soft_roce):
    assert "2 passed" in on_soft_roce("faults")


def test_doctor_finds_and_measures_the_rdma_device(on_soft_roce):
    output = on_soft_roce("doctor")
    assert f"an allreduce over libfabric (verbs;ofi_rxm on {guest.DEVICE}) takes" in output
    assert "is idle" not in output


@pytest.mark.skipif(not CCL_ROOT, reason="needs oneCCL")
def test_oneccl_works_over_verbs(on_soft_roce):
    output = on_soft_roce("oneccl")
    assert len(re.findall(r"<stdout>:3$", output, re.MULTILINE)) == 2 and "verbs;ofi_rxm" in output
