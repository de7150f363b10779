"""The oldest version of each framework that hvd accepts."""

from horovod.common.util import require_framework

OLDEST = {
    "jax": (0, 5),
    "keras": (2, 13),
    "mxnet": (1, 9),
    "optax": (0, 2),
    "tensorflow": (2, 13),  # The first whose C API has asynchronous kernels.
    "torch": (2, 1),
}


def require(framework: str) -> None:
    require_framework(framework, framework, OLDEST[framework])
