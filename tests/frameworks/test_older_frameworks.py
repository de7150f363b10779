"""The adapters' own tests, run again with older frameworks. The docs claim these versions."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import run_command, wheels
from harness.job import TESTS

FOLDER = Path(sys.prefix, "older")
TOOLS = ["cloudpickle", "hypothesis", "ml_dtypes", "pytest", "safetensors", "scikit-learn", "tqdm"]
OLDEST = ["torch==2.1.2", "tensorflow-cpu==2.13.1"]
MATRIX = [
    OLDEST,
    ["torch==2.4.1", "tensorflow-cpu==2.15.1"],
    ["torch==2.6.0", "tensorflow-cpu==2.18.1", "tf-keras==2.18.0"],
    ["torch==2.9.1", "tensorflow-cpu==2.21.0", "tf-keras==2.21.0"],
]
# The other layouts are for frameworks that these environments lack.
OTHERS = "not jax and not mxnet and not mixed and not c++ and not fake_gpu and not tutorial"
TENSORFLOW = ["frameworks/test_tensorflow.py", "frameworks/test_keras.py"]
EVERYTHING = {
    "torch": [
        f"torch/test_torch_{name}.py"
        for name in (
            "collectives",
            "derivatives",
            "distributed",
            "elastic",
            "launches",
            "optimizer",
            "sharded",
            "sharded_recovery",
            "training",
        )
    ],
    "tensorflow": [*TENSORFLOW, "frameworks/test_framework_elastic.py"],
    "adapters": ["frameworks/test_adapters.py"],
}

pytestmark = [
    pytest.mark.checkout,
    pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest end with Python 3.11"),
]


def python_with(packages):
    """An environment of its own, in which hvd is this checkout."""
    folder = FOLDER / re.sub(r"[^\d.]+", "-", " ".join(packages)).strip("-")
    python, site = folder / "bin/python", f"lib/python3.{sys.version_info[1]}/site-packages"
    if not (link := folder / site / "hvd.pth").exists():
        uv = [wheels.UV, "--quiet", "--system-certs"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        # In the checkout, whose settings keep tf-keras from installing the GPU build too.
        install = [*uv, "pip", "install", "--python", python, *packages, *TOOLS]
        subprocess.run(install, cwd=TESTS.parent, check=True)
        # Not the whole folder, whose jax/ Keras would take for JAX.
        for name in ("horovod", "_hvd_start_up.py", link.name):
            link.with_name(name).symlink_to(TESTS.parent / "plugins" / name)
    return python


def run_tests(packages, files, selection, *flags):
    command = [python_with(packages), "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += [*flags, "-k", selection, *(TESTS / file for file in files)]
    summary = run_command(command, timeout=3000).stdout.splitlines()[-1]
    print(summary)
    return int(re.match(r"(\d+) passed", summary)[1])


def test_the_oldest_pytorch():
    files = ["torch/test_torch_distributed.py", "torch/test_torch_training.py"]
    assert run_tests(OLDEST, files, "localhost:2 and not 127.0.0.1 and not compile") > 80


def test_the_oldest_tensorflow():
    assert run_tests(OLDEST, TENSORFLOW, "not 127.0.0.1") > 60


@pytest.mark.extended
@pytest.mark.parametrize("part", EVERYTHING)
@pytest.mark.parametrize("packages", MATRIX, ids=lambda each: "-".join(each[:2]))
def test_the_matrix(packages, part):
    assert run_tests(packages, EVERYTHING[part], OTHERS, "--extended") > 50
