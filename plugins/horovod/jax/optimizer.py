"""The Optax wrapper."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from horovod.common import frameworks
from horovod.common.agreement import fingerprint
from horovod.common.compression import NoneCompressor
from horovod.common.constants import Average
from horovod.common.gradients import Reduction
from horovod.common.guards.guard import guards
from horovod.common.guards.parameters import Subject
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.jax.collectives import allreduce, in_key_order
from horovod.jax.guard import watch_values
from horovod.jax.sharding.optimizer import ShardedOptimizer
from horovod.jax.sharding.share import IS_A_PART, shares_in


def _watch(gradients: Any, params: Any, state: Any, process_set: ProcessSet) -> None:
    """Without `params`, the optimizer's state stands in for them."""
    leaves, paths, _ = in_key_order(state if params is None else params)
    names = paths or [f"parameter {place}" for place in range(len(leaves))]
    # Other leaves, such as a rank's own statistics, have no gradients.
    reduced = set(names if params is None or not paths else in_key_order(gradients)[1] or ())
    watched = {
        name: leaf
        for name, leaf in zip(names, leaves, strict=True)
        if name in reduced and hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    }
    # With shares of different states the replicas stay equal, so only the stamps can tell.
    if stamps := [it.stamp for it in shares_in(state) if it.stamp is not None]:
        watched["the origin of the sharded state"] = sum(stamps)
    watched = watched or {"nothing": np.float32(0)}  # Stragglers are still found.
    subject = Subject([*watched], [np.size(it) for it in watched.values()])
    find = functools.partial(guards.find, process_set, fingerprint(subject), lambda: subject)
    watch_values(find, [*watched.values()])


def DistributedOptimizer(
    optimizer: Any,
    *,
    op: int = Average,
    compression: Any = NoneCompressor,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    sharded: bool = False,
) -> Any:
    """Returns a transformation that reduces the gradients first. Its state is the optimizer's.

    If `sharded`, each rank keeps and updates only its share of the state's arrays.
    """
    frameworks.require("optax")
    import optax

    inner = optax.with_extra_args_support(optimizer)
    reduction = Reduction(compression, op, gradient_predivide_factor, process_set=process_set)
    in_shares = ShardedOptimizer(inner, reduction)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if "value_fn" in extra:
            raise NotImplementedError(
                "a line search would follow each rank's own loss, and the ranks would drift apart"
            )
        is_dealt = sharded and reduction.needed
        if not is_dealt and shares_in(state):
            raise ValueError(IS_A_PART)
        if reduction.needed:
            if not sharded:
                gradients = allreduce(gradients, name="gradients", **reduction.arguments)
            # Optimizers such as polyak_sgd and reduce_on_plateau decide by these values.
            steering = {key: extra[key] for key in ("value", "grad") if key in extra}
            extra |= allreduce(steering, op=op, name="loss", process_set=process_set)
            if guards.are_on:
                _watch(gradients, params, state, process_set)
        return (in_shares if is_dealt else inner).update(gradients, state, params, **extra)

    class Distributed(optax.GradientTransformationExtraArgs):
        def full_state(self, state: Any) -> Any:
            """A collective: the plain optimizer's state. `state` may be any tree that holds it."""
            return in_shares.full_state(state)

        def shard_state(self, state: Any, params: Any, **extra: Any) -> Any:
            """This rank's share of the plain optimizer's state. All ranks must give the same."""
            return in_shares.shard_state(state, params, **extra) if sharded else state

        def __getattr__(self, name: str) -> Any:  # Such as has_updated() of optax.MultiSteps.
            return getattr(optimizer, name)

    return Distributed((in_shares if sharded else inner).init, update)
