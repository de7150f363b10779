"""What `hvdrun --check-build` prints."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import horovod
from horovod.common import basics, network

_FRAMEWORKS = {
    "TensorFlow": "tensorflow",
    "PyTorch": "torch",
    "MXNet": "mxnet",
    "JAX": "jax",
    "Keras": "keras",
}
_GPU_COUNTS = {
    "tensorflow": "len(tensorflow.config.list_physical_devices('GPU'))",
    "torch": "torch.cuda.device_count()",
    "mxnet": "mxnet.context.num_gpus()",
    "jax": "jax.default_backend() == 'gpu'",
}


def _run(program: str) -> subprocess.CompletedProcess[str]:
    """In a process of its own, since frameworks can crash when imported together."""
    command = [sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def is_usable(module: str) -> bool:
    return module in _FRAMEWORKS.values() and _run(f"import horovod.{module}").returncode == 0


def sees_gpu(module: str) -> bool:
    count = _GPU_COUNTS.get(module)
    return bool(count) and _run(f"import {module}; exit(not ({count}))").returncode == 0


def _examine(name: str) -> tuple[str, bool]:
    """Returns the framework's label, with any import error in it, and whether it works."""
    if not find_spec(_FRAMEWORKS[name]):
        return name, False
    result = _run(f"import horovod.{_FRAMEWORKS[name]}")
    if result.returncode == 0:
        return name, True
    reason = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}"
    return f"{name} ({reason})", False


def _examine_fabric() -> tuple[str, bool]:
    fabric = network.fabric("127.0.0.1")
    if not fabric.version:
        return "libfabric", False
    device = f"{fabric.provider} on {fabric.device}" if fabric.provider else "no usable device"
    return f"libfabric {fabric.version}, for HVD_TRANSPORT=fabric ({device})", True


def report() -> str:
    with ThreadPoolExecutor() as pool:
        frameworks = dict(pool.map(_examine, _FRAMEWORKS))
    sections = {
        "Frameworks": frameworks,
        "Controllers": {"MPI": basics.mpi_built(), "Gloo": basics.gloo_built()},
        "Tensor Operations": {
            "NCCL": bool(basics.nccl_built()),
            "DDL": basics.ddl_built(),
            "CCL": basics.ccl_built(),
            "MPI": basics.mpi_built(),
            "Gloo": basics.gloo_built(),
            **dict([_examine_fabric()]),
        },
    }
    lines = [f"hvd, with the API of Horovod v{horovod.__version__}:"]
    for heading, items in sections.items():
        lines += ["", f"Available {heading}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in items.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    print(report())
