"""Settings live here, not in pyproject.toml, so that this folder alone can test an installed wheel.

pytest puts this folder on sys.path, which makes `harness` importable. Test files need distinct
names, and their folders must have no __init__.py, or tests/torch would hide PyTorch.
"""

import os
import sys
from pathlib import Path

import pytest

from harness import wheels

CHECKOUT = Path(__file__).resolve().parent.parent

# Each mark names something that a machine may lack. CI has it all, so there nothing is skipped.
NEEDS = {
    "checkout": ("the source tree", (CHECKOUT / "WORKSPACE").exists()),
    "mxnet": ("MXNet, which ./dev setup installs", Path(sys.prefix, "mxnet").exists()),
    "root": ("root, for namespaces", os.geteuid() == 0),
}


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run what is too slow for CI")


def pytest_configure(config):
    config.addinivalue_line("markers", "extended: too slow for CI, so it needs --extended")
    for mark, (what, _) in NEEDS.items():
        config.addinivalue_line("markers", f"{mark}: needs {what}")
    config.addinivalue_line("markers", "gpu: uses CUDA tensors if HVD_TEST_DEVICE=cuda")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--extended"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("extended")])
        items[:] = [item for item in items if not item.get_closest_marker("extended")]
    for item in items:
        for mark, (what, present) in NEEDS.items():
            if not present and item.get_closest_marker(mark):
                item.add_marker(pytest.mark.skip(reason=f"needs {what}"))


@pytest.fixture(scope="session")
def checkout():
    if not NEEDS["checkout"][1]:
        pytest.skip("needs the source tree")
    return CHECKOUT


@pytest.fixture(scope="session")
def repository(checkout, tmp_path_factory):
    return wheels.clone(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def wheel(repository):
    return wheels.build(repository)
