"""The collectives. Each takes a pytree of arrays as one group, and works under jit and grad."""

from typing import Any

import jax
import jax.numpy as jnp

from horovod.common.arrays import Collective, broadcast_arrays
from horovod.common.casting import compressed, compression_classes
from horovod.common.compression import NoneCompressor
from horovod.common.constants import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    JOIN,
    MAX_GROUP_TENSORS,
    REDUCESCATTER,
    Average,
)
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.jax.callbacks import as_array, run, wait_for_callbacks

__all__ = [
    *("Compression", "allgather", "allreduce", "alltoall", "barrier", "broadcast"),
    *("broadcast_parameters", "grouped_allreduce", "join", "reducescatter"),
]

FP16Compressor, Compression = compression_classes(
    lambda x: jnp.issubdtype(x.dtype, jnp.floating), jnp.astype
)


def _on_tree(call: Collective, tree: Any, compression: Any = NoneCompressor) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    results = []
    for start in range(0, len(leaves), MAX_GROUP_TENSORS):
        group = map(as_array, leaves[start : start + MAX_GROUP_TENSORS])
        results += compressed(compression, group, lambda some: run(call, some))
    return jax.tree.unflatten(structure, results)


def allreduce(
    tree: Any,
    *,
    op: int = Average,
    name: str | None = None,
    compression: Any = NoneCompressor,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    call = Collective(ALLREDUCE, name, process_set, op, prescale_factor, postscale_factor)
    return _on_tree(call, tree, compression)


grouped_allreduce = allreduce


def allgather(
    tree: Any, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Concatenates on the first dimension, which outside jit and grad may differ by rank."""
    return _on_tree(Collective(ALLGATHER, name, process_set), tree)


def broadcast(
    tree: Any,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return _on_tree(Collective(BROADCAST, name, process_set, root_rank=root_rank), tree)


def alltoall(
    tree: Any,
    splits: Any = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends equal parts to the ranks. With `splits`, takes one array and returns a pair."""
    call = Collective(ALLTOALL, name, process_set)
    if splits is not None:
        return tuple(run(call, [tree], splits))
    return jax.tree.map(lambda leaf: run(call, [leaf])[0], tree)


def reducescatter(
    tree: Any,
    *,
    op: int = Average,
    name: str | None = None,
    compression: Any = NoneCompressor,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    call = Collective(REDUCESCATTER, name, process_set, op, prescale_factor, postscale_factor)
    return _on_tree(call, tree, compression)


def broadcast_parameters(
    tree: Any, root_rank: int = 0, process_set: ProcessSet = global_process_set
) -> Any:
    """Returns the root's parameters or optimizer state, which may hold PRNG keys. Not under jit."""
    wait_for_callbacks()
    return from_arrays(tree, broadcast_arrays(to_arrays(tree), root_rank, process_set))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    wait_for_callbacks()
    Collective(BARRIER, None, process_set).run(None)


def join() -> int:
    """Contributes zeros to the others' reductions until all have joined. Returns the last rank."""
    wait_for_callbacks()
    return int(Collective(JOIN).run(None).value())


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_arrays(tree: Any) -> list[Any]:
    return [jax.random.key_data(x) if _is_key(x) else as_array(x) for x in jax.tree.leaves(tree)]


def from_arrays(like: Any, arrays: Any) -> Any:
    """The reverse of to_arrays(). It reads only the types of `like`, which may be donated."""
    leaves, structure = jax.tree.flatten(like)
    results = [
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        if _is_key(leaf)
        else jnp.asarray(array)
        for leaf, array in zip(leaves, arrays, strict=True)
    ]
    return jax.tree.unflatten(structure, results)
