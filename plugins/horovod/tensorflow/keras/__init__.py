"""horovod.keras, under the name that goes with tf.keras."""

# ruff: noqa: F401, F403

import sys
from typing import Any

import horovod.tensorflow
from horovod.common.compression import NoneCompressor
from horovod.common.constants import Average
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.util import resolve_groups
from horovod.keras import *
from horovod.keras import callbacks, elastic
from horovod.keras.functions import PartialDistributedOptimizer

sys.modules[f"{__name__}.callbacks"] = callbacks
sys.modules[f"{__name__}.elastic"] = elastic


def DistributedOptimizer(  # type: ignore[no-redef]
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    sharded: bool = False,
) -> Any:
    """Like horovod.keras.DistributedOptimizer, with the arguments after `op` in another order."""
    return PartialDistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense,
        gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients,
        resolve_groups(num_groups, groups), process_set, None, scale_local_gradients, sharded,
    )  # fmt: skip
