"""Runs a collective on JAX arrays, at once or under a transformation, and defines its gradient."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from horovod.common import basics
from horovod.common.arrays import Collective
from horovod.common.constants import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    REDUCESCATTER,
    Average,
    Sum,
)
from horovod.common.matching import guard_shape
from horovod.common.tensors import dtype_code
from horovod.common.util import check_reducescatter_op
from horovod.jax import host
from horovod.jax.primitive import are_on_one_gpu, collective, wait_for_compiled_calls
from horovod.jax.sharding.share import IS_A_PART, is_share
from horovod.jax.step import NO_GUARD, Step


def as_array(leaf: Any) -> Any:
    """Like jnp.asarray(), but raises where that would silently cut an integer to 32 bits."""
    if is_share(leaf):
        raise TypeError(IS_A_PART)
    if isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if dtype != leaf.dtype and (leaf.astype(dtype) != leaf).any():
            raise OverflowError(f"an integer does not fit {dtype}: set JAX_ENABLE_X64=1")
    return jnp.asarray(leaf)


def run(
    call: Collective,
    leaves: list[Any],
    splits: Any = None,
    contents: object = None,
    forward_ticket: Any = None,
) -> list[Any]:
    """Returns the results. With `splits`, the received splits follow them.

    The ranks must have equal `contents`, if given. The gradient of an unnamed collective passes
    that call's ticket, since a backward pass skips the collectives that the loss does not use.
    """
    if not leaves and contents is None:
        return []
    leaves = [as_array(leaf) for leaf in leaves]
    call = checked(call, leaves)
    tickets = [] if forward_ticket is None else [forward_ticket]
    step = Step(call, NO_GUARD if contents is None else guard_shape(contents)[1], bool(tickets))
    # An empty array is a tracer exactly when a function is being compiled, even for constants.
    if any(isinstance(x, jax.core.Tracer) for x in [*leaves, *tickets, jnp.zeros(0)]):
        if splits is not None:
            raise ValueError(
                "under jit, grad or vmap, shapes must be known: use alltoall without splits"
            )
        step = step._replace(rows=_rows_if_ranks_are_alike(call, leaves))
        *results, ticket = collective.bind(*jax.lax.stop_gradient(leaves), *tickets, step=step)
        shapes = tuple(x.shape for x in leaves)
        return list(_with_gradient(call, shapes, leaves, results, None if call.name else ticket))
    wait_for_compiled_calls()
    if are_on_one_gpu(leaves):
        results = _run_on_gpu(step, leaves, tickets, splits)
    else:
        results = [jnp.asarray(x) for x in host.perform(step, [*leaves, *tickets], splits)[0]]
    return results if splits is not None else results[: len(leaves)]


def checked(call: Collective, leaves: list[Any]) -> Collective:
    """Refuses what a compiled function can't pass on to libhvd, and makes the call hashable."""
    if call.kind == REDUCESCATTER:
        check_reducescatter_op(call.op)
    if not isinstance(call.name, str | None):
        raise TypeError(f"a collective's name must be a string, not {call.name!r}")
    if call.name and "\0" in call.name:
        raise ValueError(f"the name {call.name!r} holds a NUL character")
    for dtype in {x.dtype for x in leaves}:
        dtype_code(dtype.name)
    scales = float(call.prescale), float(call.postscale)
    return Collective(*call[:3], operator.index(call.op), *scales, operator.index(call.root_rank))


def _rows(leaves: list[Any]) -> list[int]:
    """libhvd refuses to gather or split a scalar, so its count does not matter."""
    return [x.shape[0] if x.shape else 0 for x in leaves]


def _rows_if_ranks_are_alike(call: Collective, leaves: list[Any]) -> tuple[int, ...] | None:
    if call.kind not in (ALLGATHER, REDUCESCATTER):
        return None
    rank, size = call.process_set.rank() or 0, len(call.process_set.ranks)
    if call.kind == ALLGATHER:
        return tuple(rows * size for rows in _rows(leaves))
    return tuple(len(range(rank, rows, size)) for rows in _rows(leaves))


def _run_on_gpu(step: Step, leaves: list[Any], tickets: list[Any], splits: Any) -> list[Any]:
    """XLA allocates the results beforehand, so the ranks first tell each other their row counts."""
    call, received = step.call, []
    about_rows = call._replace(name=call.name and f"{call.name}.rows")
    if call.kind == ALLGATHER:
        (counts,) = about_rows.on_arrays([np.array([_rows(leaves)], np.int64)])
        step = step._replace(rows=tuple(counts.sum(0).tolist()))
    elif call.kind == ALLTOALL:
        sent = _splits(splits, _rows(leaves)[0], len(call.process_set.ranks))
        counts = about_rows.on_arrays([sent])[0]
        step = step._replace(rows=(int(counts.sum()),), splits=tuple(sent.tolist()))
        received = [jnp.asarray(counts.astype(np.int32))]
    else:
        step = step._replace(rows=_rows_if_ranks_are_alike(call, leaves))
    return [*collective.bind(*leaves, *tickets, step=step)[:-1], *received]


def _splits(given: Any, rows: int, size: int) -> Any:
    if given is None:
        if not size or rows % size:
            raise ValueError(f"the first dimension, {rows}, must be a multiple of {size} ranks")
        return np.full(size, rows // size, np.int64)
    splits = np.asarray(given)
    is_list = splits.shape == (size,) and splits.dtype.kind in "iu"
    if not is_list or splits.min() < 0 or splits.sum() > rows:
        raise ValueError(f"splits must be {size} counts that add up to at most {rows}: {splits!r}")
    return splits.astype(np.int64)


# Separate from the primitive, because JAX allows no effects in a function with a custom gradient.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_gradient(
    call: Collective, shapes: Any, inputs: list[Any], results: list[Any], ticket: Any
) -> Any:
    """Returns `results`, and tells JAX that they depend on `inputs`."""
    return results


def _forward(call: Collective, shapes: Any, inputs: Any, results: Any, ticket: Any) -> Any:
    # A higher-order gradient differentiates this function, so its result needs the rule too.
    return _with_gradient(call, shapes, inputs, results, ticket), ticket


def _backward(call: Collective, shapes: Any, ticket: Any, incoming: list[Any]) -> Any:
    """Horovod's conventions, as in the other frameworks."""
    inexact = [i for i, x in enumerate(incoming) if x.dtype != jax.dtypes.float0]
    gradients = [incoming[i] for i in inexact]
    call = call._replace(name=call.name and f"{call.name}.gradient")
    plain = Collective(ALLREDUCE, call.name, call.process_set, Average)
    again = functools.partial(run, forward_ticket=ticket)
    if call.kind in (ALLREDUCE, ALLTOALL):
        gradients = again(call, gradients)
    elif call.kind == BROADCAST:
        is_root = basics.rank() == call.root_rank
        # Not a Python `if`: a higher-order gradient needs the same collectives on every rank.
        gradients = [jnp.where(is_root, x, 0) for x in again(plain, gradients)]
    elif call.kind == ALLGATHER:
        rank, size = call.process_set.rank(), len(call.process_set.ranks)
        gradients = [jnp.split(mean, size)[rank] for mean in again(plain, gradients)]
    else:
        gradients = _gather_rows(call, gradients, [shapes[i][0] for i in inexact], ticket)
    by_index = dict(zip(inexact, gradients, strict=True))
    return [by_index.get(i) for i in range(len(incoming))], None, None


def _gather_rows(call: Collective, parts: list[Any], totals: list[int], ticket: Any) -> list[Any]:
    """The gradient of a reducescatter. Its parts are padded, as allgather needs equal shapes."""
    size = len(call.process_set.ranks)
    scale = call.prescale * call.postscale * (size if call.op == Sum else 1)
    longest = [-(-total // size) for total in totals]
    padded = [
        jnp.pad(part, [(0, rows - len(part))] + [(0, 0)] * (part.ndim - 1))
        for part, rows in zip(parts, longest, strict=True)
    ]
    wholes = run(Collective(ALLGATHER, call.name, call.process_set), padded, forward_ticket=ticket)
    results = []
    for whole, total, rows in zip(wholes, totals, longest, strict=True):
        real = [r * rows + i for r in range(size) for i in range(len(range(r, total, size)))]
        results.append(whole[np.array(real, np.int32)] * scale)
    return results


_with_gradient.defvjp(_forward, _backward)
