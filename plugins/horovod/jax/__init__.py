"""Horovod's style of API for JAX. See docs/jax.md."""

# ruff: noqa: E402, F401, F403

from horovod.common import frameworks

frameworks.require("jax")

from horovod.common.basics import *
from horovod.common.objects import allgather_object, broadcast_object
from horovod.jax import batching, elastic
from horovod.jax.collectives import *
from horovod.jax.optimizer import DistributedOptimizer
