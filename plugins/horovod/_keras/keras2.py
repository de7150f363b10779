"""The distributed optimizer for Keras 2: both its current and its legacy optimizers."""

from typing import Any

import tensorflow as tf

from horovod._keras.optimizers import Distributed
from horovod.tensorflow.gradients import (
    LocalGradientAggregationHelper,
    are_reduced,
    reduce_gradients,
)


def mixin_for(optimizer: Any, passes: int, average_passes: bool) -> type:
    return _Legacy if hasattr(optimizer, "_aggregate_gradients") else _Current


class _Distributed(Distributed):
    """Reduces as early as it can, so that programs clip and inspect reduced gradients.

    Gradients that were computed elsewhere are reduced where Keras aggregates over replicas, which
    its LossScaleOptimizer does before it looks for overflow.
    """

    # The ids of the variables whose gradients compute_gradients() has reduced, until applied.
    _hvd_computed: frozenset[int] = frozenset()
    _hvd_aggregation: LocalGradientAggregationHelper | None = None

    def _reduce(self, grads_and_vars: Any) -> list[Any]:
        gradients, variables = zip(*grads_and_vars, strict=True)
        return list(zip(self._reduce_lists(gradients, variables), variables, strict=True))

    def _reduce_lists(self, gradients: Any, variables: Any) -> list[Any]:
        keys = self._gradient_keys(variables)
        return reduce_gradients(self._hvd_reduction, gradients, variables, keys)

    def _computed(self, grads_and_vars: Any) -> Any:
        if self._hvd_passes > 1:
            return grads_and_vars
        pairs = self._reduce(grads_and_vars)
        self._hvd_computed |= {id(variable) for _, variable in pairs}
        return pairs

    def _aggregate(self, grads_and_vars: Any) -> Any:
        pairs, computed = list(grads_and_vars), self._hvd_computed
        self._forget_computed(pairs)
        rest = [pair for pair in pairs if id(pair[1]) not in computed]
        reduced = iter(self._reduce(rest) if rest else ())
        return [pair if id(pair[1]) in computed else next(reduced) for pair in pairs]

    def _forget_computed(self, pairs: list[Any]) -> None:
        self._hvd_computed -= {id(variable) for _, variable in pairs}

    def _apply(self: Any, grads_and_vars: Any, name: Any, aggregate: bool) -> Any:
        apply = super().apply_gradients  # type: ignore[misc]
        if self._hvd_passes == 1:
            pairs = list(grads_and_vars)
            result = apply(pairs, name=name, experimental_aggregate_gradients=aggregate)
            self._forget_computed(pairs)
            return result
        if self._hvd_aggregation is None:
            self._hvd_aggregation = LocalGradientAggregationHelper(
                self._hvd_passes, self._hvd_average, self._hvd_reduction.sparse_as_dense
            )
        gradients, variables = zip(*grads_and_vars, strict=True)
        aggregate = aggregate and not are_reduced(self._hvd_reduction, gradients)

        def reduce(sums: list[Any]) -> list[Any]:
            return self._reduce_lists(sums, variables) if aggregate else sums

        is_last, sums = self._hvd_aggregation.add(gradients, variables, reduce)

        def step() -> Any:
            pairs = list(zip(sums, variables, strict=True))
            return _after(apply(pairs, name=name, experimental_aggregate_gradients=False))

        done = tf.cond(is_last, step, lambda: _after(self.iterations.assign_add(1)))
        # In a graph a legacy optimizer returns the operation, which its callers run or branch on.
        if isinstance(self, _Legacy) and not tf.executing_eagerly():
            return tf.group(done)
        return self.iterations


def _after(update: Any) -> Any:
    """A constant that waits for `update`, as both branches of tf.cond() must return one type."""
    with tf.control_dependencies([update]):
        return tf.constant(True)


class _Current(_Distributed):
    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._computed(super().compute_gradients(*args, **kwargs))  # type: ignore[misc]

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Any:
        return self.compute_gradients(loss, var_list, tape)

    def aggregate_gradients(self, grads_and_vars: Any) -> Any:
        return super().aggregate_gradients(self._aggregate(grads_and_vars))  # type: ignore[misc]

    def apply_gradients(
        self,
        grads_and_vars: Any,
        name: Any = None,
        skip_gradients_aggregation: bool = False,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        aggregate = experimental_aggregate_gradients and not skip_gradients_aggregation
        return self._apply(grads_and_vars, name, aggregate)


class _Legacy(_Distributed):
    def _compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._computed(super()._compute_gradients(*args, **kwargs))  # type: ignore[misc]

    def get_gradients(self, loss: Any, params: Any) -> Any:
        gradients = super().get_gradients(loss, params)  # type: ignore[misc]
        pairs = zip(gradients, tf.nest.flatten(params), strict=True)
        return [gradient for gradient, _ in self._computed(pairs)]

    def _aggregate_gradients(self, grads_and_vars: Any) -> Any:
        return super()._aggregate_gradients(self._aggregate(grads_and_vars))  # type: ignore[misc]

    def apply_gradients(
        self, grads_and_vars: Any, name: Any = None, experimental_aggregate_gradients: bool = True
    ) -> Any:
        return self._apply(grads_and_vars, name, experimental_aggregate_gradients)
