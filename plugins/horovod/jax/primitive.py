"""The JAX primitive behind every collective: how it runs, and how it is compiled.

It has an ordered effect. So JAX chains the calls with tokens, within and between compiled
functions, and neither JAX nor XLA drops, merges or reorders one. Under jax.checkpoint, JAX keeps
the results of an operation with an effect instead of running it again.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import effects
from jax._src.dispatch import runtime_tokens
from jax._src.sharding_impls import SPMDAxisContext
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from horovod.common import hooks
from horovod.common.runtime import is_elastic, runtime
from horovod.jax import ffi, host
from horovod.jax.library import library
from horovod.jax.step import Step


class CollectiveEffect(effects.Effect):
    def __str__(self) -> str:
        return "HorovodCollective"


EFFECT = CollectiveEffect()
for _types in (
    effects.ordered_effects,
    effects.shardable_ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
):
    _types.add_type(CollectiveEffect)
# Without this set, jax.checkpoint drops a scan's calls whose results this rank does not use.
if hasattr(effects, "partial_eval_kept_effects"):
    effects.partial_eval_kept_effects.add_type(CollectiveEffect)
    effects.remat_allowed_effects.add_type(CollectiveEffect)

collective = Primitive("hvd_collective")
collective.multiple_results = True


@collective.def_effectful_abstract_eval
def _result_types(*operands: Any, step: Step) -> Any:
    return step.result_types(list(operands)), {EFFECT}


def _refuse_tangents(*arguments: Any, step: Step) -> Any:
    """Only collectives on shares come here: calls.py gives the others their gradients."""
    raise NotImplementedError("a sharded optimizer's update can't be differentiated")


ad.primitive_jvps[collective] = _refuse_tangents


def wait_for_compiled_calls() -> None:
    """Compiled functions run in the background, and collectives must keep the program's order."""
    try:
        jax.effects_barrier()
    except Exception:
        runtime_tokens.clear()  # Otherwise every later call would fail with this error too.
        raise


def _forget_session() -> None:
    runtime_tokens.clear()
    if is_elastic():
        jax.clear_caches()  # Compiled functions have the old number of ranks built in.


runtime.after_stop.append(_forget_session)


def are_on_one_gpu(arrays: Sequence[Any]) -> bool:
    if not ffi.gpus():
        return False
    devices = {device for x in arrays for device in jnp.asarray(x).devices()}
    return len(devices) == 1 and devices.pop() in ffi.gpus()


@collective.def_impl
def _run_now(*operands: Any, step: Step) -> list[Any]:
    wait_for_compiled_calls()
    if not are_on_one_gpu(operands):
        return [jnp.asarray(x) for x in host.perform_with_known_shapes(step, *operands)]
    library.hvd_jax_take_failure()
    try:
        with jax.disable_jit(False):
            results = _compiled(step, *operands)
        wait_for_compiled_calls()
    except jax.errors.JaxRuntimeError as error:
        if status := library.hvd_jax_take_failure():
            raise hooks.error_for(status, str(error).encode()) from None
        raise
    runtime.session.check()  # A peer may have failed after the work was queued.
    return list(results)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(step: Step, *operands: Any) -> Any:
    return collective.bind(*operands, step=step)


def _lower(context: Any, *operands: Any, step: Step) -> list[Any]:
    axes = context.module_context.axis_context
    if isinstance(axes, SPMDAxisContext) and axes.mesh.size > 1:
        # Each device would make the call, and they would meet the other ranks' in any order.
        raise NotImplementedError("call hvd's collectives outside shard_map and pmap")
    platform, *others = context.platforms or context.module_context.platforms
    token = context.tokens_in.get(EFFECT)
    # A rank communicates through one device. For a function on several, a callback gathers first.
    if not others and getattr(axes, "num_devices", 1) == 1 and ffi.serves(platform):
        token, results = ffi.lower(platform, context, token, operands, step)
    else:
        token, results = host.lower(context, token, operands, step)
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))
    return results


def register_uncached(primitive: Primitive, rule: Any) -> None:
    """On a TPU each callback needs channels of its own, so JAX must not reuse a call's lowering."""
    caches = "cacheable" in inspect.signature(mlir.register_lowering).parameters
    mlir.register_lowering(primitive, rule, **({"cacheable": False} if caches else {}))


register_uncached(collective, _lower)
