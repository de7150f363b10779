"""Horovod's API for TensorFlow. See docs/tensorflow.md."""

# ruff: noqa: E402, F401, F403
from typing import Any

from horovod.common import frameworks

frameworks.require("tensorflow")

from horovod._keras.versions import keep_xla_off
from horovod.tensorflow import elastic, mpi_ops, util
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.functions import (
    BroadcastGlobalVariablesHook,
    allgather_object,
    broadcast_global_variables,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
)
from horovod.tensorflow.gradients import LocalGradientAggregationHelper
from horovod.tensorflow.mpi_ops import *
from horovod.tensorflow.optimizers import (
    DistributedGradientTape,
    DistributedOptimizer,
    PartialDistributedGradientTape,
)
from horovod.tensorflow.util import *

keep_xla_off()


def __getattr__(name: str) -> Any:
    # Imported on first use: only by then is it known whether the program uses Keras 2 or 3.
    if name == "SyncBatchNormalization":
        from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization

        return SyncBatchNormalization
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
