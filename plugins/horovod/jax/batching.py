"""What jax.vmap does with a collective."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from horovod.common.constants import ALLREDUCE, BROADCAST, Adasum
from horovod.jax.primitive import EFFECT, collective
from horovod.jax.step import ON_SHARES, TICKET, Step


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, step: Step) -> Any:
    """One collective carries the whole batch, on the same axis whatever each rank maps over."""
    call, count = step.call, len(operands) - step.has_ticket
    if call.kind in ON_SHARES:
        raise NotImplementedError("a sharded optimizer does not work under vmap")
    tensors, ticket = list(zip(operands[:count], axes, strict=False)), operands[count:]
    if ticket and axes[-1] is not None:  # As when the examples take different branches of a cond.
        step, ticket = step._replace(has_ticket=False, guard=0), ()
    # The other collectives cut or join the first axis.
    place = 0 if call.kind in (ALLREDUCE, BROADCAST) else 1
    if place == 1 and any(x.ndim == (axis is not None) for x, axis in tensors):
        raise ValueError("a tensor with no dimensions can't be gathered or split")
    moved = [x if axis is None else jnp.moveaxis(x, axis, place) for x, axis in tensors]
    places = [None if axis is None else place for _, axis in tensors]
    if call.op == Adasum and place in places:
        return _one_example_at_a_time(step, moved, places, ticket), [0] * count + [None]
    return collective.bind(*moved, *ticket, step=step), [*places, None]


def _one_example_at_a_time(
    step: Step, tensors: list[Any], axes: list[Any], ticket: Sequence[Any]
) -> list[Any]:
    """Adasum weighs a tensor by its norm, which must not include the batch's other examples."""

    def run_one(_: Any, example: list[Any]) -> Any:
        inputs = [whole if x is None else x for x, whole in zip(example, tensors, strict=True)]
        *results, own_ticket = collective.bind(*inputs, *ticket, step=step)
        return own_ticket, results

    batch = [None if axis is None else x for x, axis in zip(tensors, axes, strict=True)]
    last_ticket, results = jax.lax.scan(run_one, jnp.zeros(TICKET.shape, TICKET.dtype), batch)
    return [*results, last_ticket]


def _batch_while_loop(*arguments: Any, cond_jaxpr: Any, **params: Any) -> Any:
    """If a loop's condition has an ordered effect, JAX goes on updating the finished examples."""
    if EFFECT in cond_jaxpr.effects:
        raise NotImplementedError(
            "under vmap, a while_loop's condition can't have a collective: call it in the body, "
            "and carry its result"
        )
    return _jaxs_while_rule(*arguments, cond_jaxpr=cond_jaxpr, **params)


_jaxs_while_rule = batching.fancy_primitive_batchers[jax.lax.while_p]
batching.fancy_primitive_batchers[jax.lax.while_p] = _batch_while_loop
batching.primitive_batchers[collective] = _batch
