"""A framework that is missing or unsupported gives an ImportError that says what to install."""

import sys

import pytest

from harness import run_command
from horovod.common import basics, util
from horovod.runner.common.util import env

PROGRAM = """
import importlib, sys
sys.path.insert(0, ".")
sys.modules.update(dict.fromkeys(sys.argv[2:]))
try:
    importlib.import_module(sys.argv[1])
except ImportError as error:
    print(error)
"""


def import_error(module, folder, missing=(), **fakes):
    for name, source in fakes.items():
        (folder / f"{name}.py").write_text(source)
    return run_command([sys.executable, "-c", PROGRAM, module, *missing], cwd=folder).stdout


@pytest.mark.parametrize("framework", ["tensorflow", "keras", "jax", "mxnet", "torch"])
def test_missing_or_too_old(framework, tmp_path):
    module, advice = f"horovod.{framework}", f"pip install '{framework}>="
    assert advice in import_error(module, tmp_path, missing=[framework])
    too_old = import_error(module, tmp_path, **{framework: "__version__ = '0.1.2'"})
    assert advice in too_old and "0.1.2" in too_old


def test_keras_without_its_back_end(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    assert "pip install tensorflow" in import_error("horovod.keras", tmp_path, ["tensorflow"])


@pytest.mark.mxnet
def test_mxnet_with_a_new_numpy(tmp_path):
    (tmp_path / "mxnet").symlink_to(f"{sys.prefix}/mxnet/mxnet")
    assert "numpy<1.24" in import_error("horovod.mxnet", tmp_path)


def test_check_build_says_why_an_installed_framework_is_unusable(tmp_path):
    for framework in ("tensorflow", "keras", "jax", "mxnet", "torch"):
        (tmp_path / f"{framework}.py").write_text("__version__ = '0.1.2'")
    build = run_command(["hvdrun", "--check-build"], env={"PYTHONPATH": tmp_path}).stdout
    assert "[ ] JAX (ImportError: jax 0.1.2 is too old for hvd: pip install 'jax>=" in build


def test_what_other_libraries_import():
    assert util.extension_available("torch") and not util.extension_available("caffe")
    assert (util.mpi_built(), util.gloo_built()) == (False, True)
    assert util.nccl_built() == basics.nccl_built()
    assert [*map(env.is_exportable, ["PATH", "OLDPWD", "BASH_FUNC_x%%"])] == [True, False, False]
    assert env.get_env_rank_and_size() == (0, 1)
    show = "from horovod.runner.common.util import env; print(env.get_env_rank_and_size())"
    launch = [sys.executable, "-m", "horovod.runner.launch", "-np", 2, sys.executable, "-c", show]
    lines = sorted(run_command(launch).stdout.splitlines())
    assert lines == ["[0]<stdout>:(0, 2)", "[1]<stdout>:(1, 2)"]


def test_gpu_available_follows_the_framework(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for count in (0, 10):
        (tmp_path / "torch.py").write_text(f"class cuda: device_count = lambda: {count}")
        assert util.gpu_available("torch") == (count > 0 and basics.cuda_built())
