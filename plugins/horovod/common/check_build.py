"""What `hvdrun --check-build` prints."""

from importlib.util import find_spec

import horovod
from horovod.common import basics

_FRAMEWORKS = {"TensorFlow": "tensorflow", "PyTorch": "torch", "MXNet": "mxnet", "JAX": "jax"}


def _usable(module: str) -> bool:
    """Nothing is compiled against a framework, so it need only be installed."""
    return bool(find_spec(module) and find_spec(f"horovod.{module}"))


def report() -> str:
    sections = {
        "Frameworks": {name: _usable(module) for name, module in _FRAMEWORKS.items()},
        "Controllers": {"MPI": basics.mpi_built(), "Gloo": basics.gloo_built()},
        "Tensor Operations": {
            "NCCL": bool(basics.nccl_built()),
            "DDL": basics.ddl_built(),
            "CCL": basics.ccl_built(),
            "MPI": basics.mpi_built(),
            "Gloo": basics.gloo_built(),
        },
    }
    lines = [f"hvd, with the API of Horovod v{horovod.__version__}:"]
    for heading, items in sections.items():
        lines += ["", f"Available {heading}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in items.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    print(report())
