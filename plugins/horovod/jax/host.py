"""The route through host memory. Under jit it is a callback, which every JAX platform has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src.callback import _OrderedIOEffect
from jax.experimental import io_callback
from jax.interpreters import mlir

from horovod.common.constants import ALLREDUCE, ALLTOALL
from horovod.common.exceptions import HorovodMismatchError
from horovod.jax.library import library
from horovod.jax.step import NO_GUARD, Step


def perform(step: Step, operands: Sequence[Any], splits: Any = None) -> tuple[list[Any], Any]:
    """Returns the results and the ticket. An alltoall's result is followed by the received splits.

    It submits the same collectives as plugins/jax/handlers.cc, so ranks may differ in their route.
    """
    call, arrays, width = step.call, list(operands), step.guard
    set_id = call.process_set.process_set_id
    if step.has_ticket:
        width = library.hvd_jax_ticket_age(set_id, int(np.asarray(arrays.pop())[0]))
    counts = not call.name and set_id is not None
    ticket = np.array([library.hvd_jax_take_ticket(set_id) if counts else 0, 0], np.int32)
    if width == NO_GUARD:
        return call.on_arrays(arrays, splits), ticket
    guard = np.zeros((0, width), np.float32)
    if call.kind != ALLTOALL:
        return call.on_arrays([*arrays, guard], splits)[:-1], ticket
    call._replace(kind=ALLREDUCE).on_arrays([guard])  # An alltoall takes only one tensor.
    return call.on_arrays(arrays, splits), ticket


def perform_with_known_shapes(step: Step, *operands: Any) -> list[Any]:
    """Returns values of step.result_types()."""
    types = step.result_types(list(operands))
    results, ticket = perform(step, operands, step.splits or None)
    results = [*results[: len(types) - 1], ticket]
    if [x.shape for x in results] != [x.shape for x in types]:
        raise HorovodMismatchError("under jit, grad or vmap, all ranks must send the same shapes")
    return results


def lower(context: Any, token: Any, operands: Sequence[Any], step: Step) -> tuple[Any, list[Any]]:
    """Emits a callback that runs after `token`. Returns the next token and the results."""
    callback = functools.partial(perform_with_known_shapes, step)
    return lower_in_order(
        context,
        token,
        lambda *xs: io_callback(callback, context.avals_out, *xs, ordered=True),
        operands,
    )


def lower_in_order(
    context: Any, token: Any, function: Callable[..., Any], operands: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Like lower(), for any function whose only effects are ordered callbacks."""
    rule = mlir.lower_fun(function)
    inner = context.replace(tokens_in=mlir.TokenSet({_OrderedIOEffect: token}), tokens_out=None)
    results = rule(inner, *operands)
    return inner.tokens_out.get(_OrderedIOEffect), list(results)
