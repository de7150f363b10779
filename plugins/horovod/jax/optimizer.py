"""The Optax wrapper."""

import functools
from typing import Any

import numpy as np

from horovod.common import frameworks
from horovod.common.agreement import fingerprint
from horovod.common.compression import NoneCompressor
from horovod.common.constants import Average
from horovod.common.gradients import Reduction
from horovod.common.guards.guard import guards
from horovod.common.guards.parameters import Subject
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.jax.collectives import allreduce, in_key_order, key_impl_of
from horovod.jax.guard import watch_values


def _watch(params: Any, process_set: ProcessSet) -> None:
    leaves, paths, _ = in_key_order(params)
    names = paths or [f"parameter {place}" for place in range(len(leaves))]
    pairs = [(name, it) for name, it in zip(names, leaves, strict=True) if key_impl_of(it) is None]
    subject = Subject([name for name, _ in pairs], [np.size(it) for _, it in pairs])
    if pairs:
        find = functools.partial(guards.find, process_set, fingerprint(subject), lambda: subject)
        watch_values(find, [leaf for _, leaf in pairs])


def DistributedOptimizer(
    optimizer: Any,
    *,
    op: int = Average,
    compression: Any = NoneCompressor,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns a transformation that reduces the gradients first. Its state is the optimizer's."""
    frameworks.require("optax")
    import optax

    inner = optax.with_extra_args_support(optimizer)
    reduction = Reduction(compression, op, gradient_predivide_factor, process_set=process_set)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if "value_fn" in extra:
            raise NotImplementedError(
                "a line search would follow each rank's own loss, and the ranks would drift apart"
            )
        if reduction.needed:
            gradients = allreduce(gradients, name="gradients", **reduction.arguments)
            # Optimizers such as polyak_sgd and reduce_on_plateau decide by these values.
            steering = {key: extra[key] for key in ("value", "grad") if key in extra}
            extra |= allreduce(steering, op=op, name="loss", process_set=process_set)
            if params is not None and guards.are_on:
                _watch(params, process_set)
        return inner.update(gradients, state, params, **extra)

    class Distributed(optax.GradientTransformationExtraArgs):
        def __getattr__(self, name: str) -> Any:  # Such as has_updated() of optax.MultiSteps.
            return getattr(optimizer, name)

    return Distributed(inner.init, update)
