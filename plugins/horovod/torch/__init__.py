"""Horovod's API for PyTorch. docs/api.md is the reference."""

# ruff: noqa: E402, F401, F403

from horovod.common import frameworks

frameworks.require("torch")

import torch

from horovod.common.objects import allgather_object, broadcast_object
from horovod.torch import elastic, mpi_ops
from horovod.torch.compression import Compression
from horovod.torch.functions import broadcast_optimizer_state, broadcast_parameters
from horovod.torch.mpi_ops import *
from horovod.torch.optimizer import DistributedOptimizer
from horovod.torch.slow_links import DiLoCo, PowerSGD
from horovod.torch.sync_batch_norm import SyncBatchNorm

if torch.distributed.is_available():
    from horovod.torch import distributed
