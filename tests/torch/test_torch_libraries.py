"""Unchanged scripts of the libraries on PyTorch, against one process on the whole batch."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from harness import Cluster, run, run_command

SCRIPTS = Path(__file__).with_name("libraries")
ENV = {"HF_HUB_OFFLINE": 1, "DS_ACCELERATOR": "cpu", "USE_TF": 0}
ON_HVD = ["--torch-backend", "hvd"]


def check_replicas(result, backend):
    task = runpy.run_path(str(SCRIPTS / "task.py"))
    task["train"](model := task["Model"]())
    first, second = map(json.loads, re.findall(r"replica (\[.*\])", result.stdout))
    assert first == second
    assert first == [backend, 2, pytest.approx(task["weights"](model.parameters()), abs=1e-6)]


@pytest.mark.parametrize(
    "words",
    [
        *["ddp", "fsdp2", "trainer", "accelerate", "lightning", "deepspeed 2"],
        *(pytest.param(f"deepspeed {stage}", marks=pytest.mark.extended) for stage in (0, 1, 3)),
    ],
)
def test_on_hvd(words):
    name, *arguments = words.split()
    script = SCRIPTS / f"with_{name}.py"
    check_replicas(run(script, *arguments, flags=ON_HVD, env=ENV, timeout=400), "hvd")


@pytest.mark.parametrize(
    "name",
    [
        "accelerate",
        *(pytest.param(it, marks=pytest.mark.extended) for it in ("trainer", "lightning")),
    ],
)
def test_on_their_own_back_end(name):
    check_replicas(run(SCRIPTS / f"with_{name}.py", env=ENV, timeout=400), "gloo")


@pytest.mark.root
@pytest.mark.extended
@pytest.mark.parametrize("words", ["ddp", "fsdp2", "trainer", "accelerate", "deepspeed 2"])
def test_on_two_machines(words):
    name, *arguments = words.split()
    with Cluster(2) as cluster:
        script = SCRIPTS / f"with_{name}.py"
        check_replicas(cluster.run(script, *arguments, flags=ON_HVD, env=ENV, timeout=400), "hvd")


@pytest.mark.root
def test_lightnings_own_launch():
    with Cluster(1) as cluster:
        command = [*cluster.head.enter, sys.executable, SCRIPTS / "with_lightning.py", "hvd"]
        check_replicas(run_command(command, env=ENV, timeout=400), "hvd")
