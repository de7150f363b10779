"""The collectives. Each takes a pytree of arrays as one group, also under jit, grad and vmap."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from horovod.common.arrays import Collective, buckets, byte_size
from horovod.common.casting import compressed, compression_classes
from horovod.common.compression import NoneCompressor
from horovod.common.constants import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    CPU,
    GLOBAL_SET_ID,
    JOIN,
    MAX_GROUP_TENSORS,
    NO_REDUCTION,
    REDUCESCATTER,
    Average,
)
from horovod.common.matching import guard_shape
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import runtime
from horovod.jax import ffi
from horovod.jax.calls import as_array, run
from horovod.jax.library import library
from horovod.jax.primitive import wait_for_compiled_calls
from horovod.jax.sharding.share import is_share, require_one_state

__all__ = [
    *("Compression", "allgather", "allreduce", "alltoall", "barrier", "broadcast"),
    *("broadcast_parameters", "grouped_allreduce", "join", "reducescatter"),
]

FP16Compressor, Compression = compression_classes(
    lambda x: jnp.issubdtype(x.dtype, jnp.floating), jnp.astype
)


def _path_text(path: Any) -> str:
    """The same for a dict's key and for a field, as a restored checkpoint may have either."""
    return "/".join(jax.tree_util.keystr((key,)).strip("[]'.") for key in path)


def in_key_order(tree: Any) -> tuple[list[Any], list[str] | None, Callable[[Any], Any]]:
    """Returns the leaves sorted by path, their paths, and a function that makes a tree of results.

    An array or a flat list has no paths: it is a plain group, as in the other frameworks. A share
    of a sharded optimizer's state counts as one leaf.
    """
    pairs, structure = jax.tree_util.tree_flatten_with_path(tree, is_share)
    paths = [_path_text(path) for path, _ in pairs]
    is_flat = type(tree) in (list, tuple) and paths == [*map(str, range(len(tree)))]
    is_plain = is_flat or jax.tree_util.treedef_is_leaf(structure)
    order = sorted(range(len(pairs)), key=None if is_plain else paths.__getitem__)

    def unflatten(results: Any) -> Any:
        by_place = dict(zip(order, results, strict=True))
        return jax.tree.unflatten(structure, [by_place[place] for place in range(len(order))])

    return [pairs[place][1] for place in order], None if is_plain else sorted(paths), unflatten


def paths_of(tree: Any) -> list[str]:
    """Those of in_key_order(), and for an array or a flat list too."""
    leaves, paths, _ = in_key_order(tree)
    if paths is None and type(tree) in (list, tuple):
        return [*map(str, range(len(leaves)))]
    return paths or [""] * len(leaves)


def _on_tree(call: Collective, tree: Any, compression: Any = NoneCompressor) -> Any:
    leaves, paths, unflatten = in_key_order(tree)
    # An alltoall takes one tensor, and a group needs room for its guard.
    size = 1 if call.kind == ALLTOALL else MAX_GROUP_TENSORS - 1
    contents = guard_shape((paths, len(leaves))) if paths or len(leaves) > size else None
    results = []
    for start in range(0, len(leaves), size):
        group = map(as_array, leaves[start : start + size])
        results += compressed(compression, group, lambda some: run(call, some, None, contents))
    return unflatten(results)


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
    """Concatenates on the first dimension, which outside jit, grad and vmap may differ by rank."""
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
    return _on_tree(call, tree)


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
    """Returns the root's parameters or optimizer state, which may hold PRNG keys. Not under jit.

    Each rank keeps its shares of a sharded optimizer's state, if they belong with the root's.
    """
    everything, paths, unflatten = in_key_order(tree)
    leaves = [it for it in everything if not is_share(it)]
    shares = {place: it for place, it in enumerate(everything) if is_share(it)}
    contents = guard_shape((paths, [*shares]) if shares else paths)
    call = Collective(BROADCAST, "variables", process_set, root_rank=root_rank)
    own, arrays = [*map(to_array, leaves)], []
    # A rank without leaves takes part too, so that it hears if another rank has some.
    for bucket in [*buckets([*map(byte_size, own)])] or [range(0)]:
        arrays += run(call, own[bucket.start : bucket.stop], None, contents)
    if shares:
        require_one_state([*shares.values()], process_set)
    results = map(from_array, arrays, map(key_impl_of, leaves))
    return unflatten(it if is_share(it) else next(results) for it in everything)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    wait_for_compiled_calls()
    Collective(BARRIER, None, process_set).run(None)


def join() -> int:
    """Contributes zeros to the others' reductions until all have joined. Returns the last rank."""
    wait_for_compiled_calls()
    arguments = None, GLOBAL_SET_ID, *NO_REDUCTION, 0, None, _join_device()
    return int(runtime.session.run(JOIN, None, None, *arguments).value())


def _join_device() -> int:
    """The GPU that this rank's collectives have used, or else that of new arrays, or the CPU."""
    if (ordinal := library.hvd_jax_gpu()) != CPU:
        return int(ordinal)
    (device,) = jnp.zeros(0).devices()
    return int(device.local_hardware_id) if device in ffi.gpus() else CPU


def key_impl_of(leaf: Any) -> Any:
    """The generator of a typed PRNG key, or None for any other leaf."""
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_impl(leaf) if is_key else None


def to_array(leaf: Any) -> Any:
    return as_array(leaf) if key_impl_of(leaf) is None else jax.random.key_data(leaf)


def from_array(array: Any, key_impl: Any) -> Any:
    """The reverse of to_array()."""
    if key_impl is None:
        return jnp.asarray(array)
    return jax.random.wrap_key_data(array, impl=key_impl)
