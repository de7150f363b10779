"""Horovod's API for MXNet. See docs/mxnet.md."""

# ruff: noqa: E402, F401, F403

from horovod.common import frameworks

try:
    frameworks.require("mxnet")
except AttributeError as error:
    raise ImportError(
        "MXNet needs an older NumPy, and so Python 3.10 or 3.11: pip install 'numpy<1.24'"
    ) from error

from horovod.common.objects import allgather_object, broadcast_object
from horovod.mxnet import mpi_ops
from horovod.mxnet.compression import Compression
from horovod.mxnet.mpi_ops import *
from horovod.mxnet.training import DistributedOptimizer, DistributedTrainer, broadcast_parameters
