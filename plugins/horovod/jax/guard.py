"""Runs a guard after the reduction of gradients, also under jit.

There it is a callback that only counts, and now and then a second one that gets the parameters.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from horovod.common.guards.guard import Guard
from horovod.common.guards.parameters import Parameters
from horovod.jax import host
from horovod.jax.primitive import EFFECT, register_uncached, wait_for_compiled_calls

_step = Primitive("hvd_guard")
_step.multiple_results = True
_step.def_effectful_abstract_eval(lambda *_, **__: ([], {EFFECT}))
# Under vmap the operands are many models' parameters, which are no replica of one.
batching.fancy_primitive_batchers[_step] = lambda *_, **__: ([], [])


@_step.def_impl
def _step_now(*values: Any, find: Callable[[], Guard]) -> list[Any]:
    wait_for_compiled_calls()
    find().step(Parameters(values.__getitem__))
    return []


def _lower(context: Any, *operands: Any, find: Callable[[], Guard]) -> list[Any]:
    # A callback would make a GPU wait for the host in every step, and can't be exported.
    platforms = context.platforms or context.module_context.platforms
    is_asked_for = bool(os.environ.get("HVD_GUARDS"))
    is_exported = context.module_context.lowering_parameters.for_export
    is_sharded = getattr(context.module_context.axis_context, "num_devices", 1) != 1
    if is_exported or is_sharded or (tuple(platforms) != ("cpu",) and not is_asked_for):
        context.set_tokens_out(context.tokens_in)
        return []

    # A callback copies its operands, so each gets only those of one turn. The last gets all.
    choices = [*find().turns, range(len(operands))]

    def choose() -> Any:
        if not (guard := find()).count():
            return np.int32(0)
        return np.int32(len(choices) if guard.origins.is_alert else 1 + guard.turn)

    def inspect(places: Sequence[int], *values: Any) -> None:
        find().inspect(Parameters(dict(zip(places, values, strict=True)).__getitem__))

    def step(*values: Any) -> list[Any]:
        def show(places: Sequence[int]) -> None:
            shown = [values[place] for place in places]
            io_callback(functools.partial(inspect, places), None, *shown, ordered=True)

        choice = io_callback(choose, jax.ShapeDtypeStruct((), np.int32), ordered=True)
        jax.lax.switch(choice, [lambda: None, *(functools.partial(show, it) for it in choices)])
        return []

    token, _ = host.lower_in_order(context, context.tokens_in.get(EFFECT), step, operands)
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))
    return []


register_uncached(_step, _lower)


def watch_values(find: Callable[[], Guard], values: Sequence[Any]) -> None:
    _step.bind(*(jax.lax.stop_gradient(jnp.asarray(it)) for it in values), find=find)


def watch_variables(
    find: Callable[[], Guard], variables: Sequence[Any], reduced: list[Any]
) -> list[Any]:
    """For Keras on JAX, where a variable's value is the one that the compiled step was given."""
    watch_values(find, [variable.value for variable in variables])
    return reduced
