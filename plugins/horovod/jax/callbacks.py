"""Runs a collective on JAX arrays: at once, or when traced through an ordered host callback.

Callbacks are the one way out of a compiled function that every JAX platform has, TPUs included.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import runtime_tokens
from jax.experimental import io_callback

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
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.matching import UnnamedCalls
from horovod.common.runtime import is_elastic, runtime
from horovod.common.util import check_reducescatter_op


def wait_for_callbacks() -> None:
    """Compiled functions run in the background, and collectives must keep the program's order."""
    try:
        jax.effects_barrier()
    except Exception:
        runtime_tokens.clear()  # Otherwise every later callback would fail with this error too.
        raise


def _forget_session() -> None:
    runtime_tokens.clear()
    if is_elastic():
        jax.clear_caches()  # Compiled functions have the old number of ranks built in.


runtime.after_stop.append(_forget_session)
_unnamed_calls = UnnamedCalls()


def as_array(leaf: Any) -> Any:
    """Like jnp.asarray(), but raises where that would silently cut an integer to 32 bits."""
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

    The ranks must have equal `contents`, if given. A gradient passes the ticket of its forward
    collective, since a rank's backward pass skips the collectives that its loss does not use.
    """
    if not leaves:
        return []
    leaves = [as_array(leaf) for leaf in leaves]

    def on_host(arrays: list[Any], forward_ticket: Any) -> tuple[list[Any], Any]:
        expected = contents
        if forward_ticket is not None and not call.name:
            expected = _unnamed_calls.age(call.process_set, int(forward_ticket))
        ticket = np.int32(0 if call.name else _unnamed_calls.ticket(call.process_set))
        if expected is None:
            return call.on_arrays(arrays, splits), ticket
        return call.guarded(arrays, expected), ticket

    # An empty array is a tracer exactly when a function is being compiled, even for constants.
    if not any(isinstance(x, jax.core.Tracer) for x in [*leaves, jnp.zeros(0)]):
        wait_for_callbacks()
        results = [jnp.asarray(array) for array in on_host(leaves, forward_ticket)[0]]
        return results if splits is not None else results[: len(leaves)]
    if splits is not None:
        raise ValueError("under jit or grad, shapes must be known: use alltoall without splits")
    if call.kind == REDUCESCATTER:
        check_reducescatter_op(call.op)
    shapes = [jax.ShapeDtypeStruct(_result_shape(call, x.shape), x.dtype) for x in leaves]

    def callback(arrays: list[Any], forward_ticket: Any) -> tuple[list[Any], Any]:
        results, ticket = on_host(arrays, forward_ticket)
        if [x.shape for x in results[: len(arrays)]] != [x.shape for x in shapes]:
            raise HorovodMismatchError("under jit or grad, all ranks must send the same shapes")
        return results[: len(arrays)], ticket

    types = shapes, jax.ShapeDtypeStruct((), np.int32)
    inputs = jax.lax.stop_gradient(leaves), forward_ticket
    results, ticket = io_callback(callback, types, *inputs, ordered=True)
    return list(_with_gradient(call, tuple(x.shape for x in leaves), leaves, results, ticket))


def _result_shape(call: Collective, shape: tuple[int, ...]) -> tuple[int, ...]:
    if call.kind not in (ALLGATHER, REDUCESCATTER) or not shape:
        return shape
    rank, size = call.process_set.rank() or 0, len(call.process_set.ranks)
    rows = shape[0] * size if call.kind == ALLGATHER else len(range(rank, shape[0], size))
    return (rows, *shape[1:])


# Separate from the callback, because JAX does not differentiate a function with effects.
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
