"""Reducing gradients, at once or after some passes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from horovod.common.arrays import Collective
from horovod.common.constants import ALLREDUCE
from horovod.common.gradients import Reduction
from horovod.common.runtime import runtime
from horovod.tensorflow.guard import watch_variables
from horovod.tensorflow.kernels import membership
from horovod.tensorflow.mpi_ops import divide_by_size, reduce_group

# What reduce_gradients() returned, by process set and id, so that a gradient that goes from a
# distributed tape to a distributed optimizer is reduced once.
_reduced: weakref.WeakValueDictionary[tuple[Any, int], Any] = weakref.WeakValueDictionary()


def are_reduced(reduction: Reduction, gradients: Sequence[Any]) -> bool:
    set_id = reduction.process_set.process_set_id
    present = [x for x in gradients if x is not None]
    return bool(present) and all(_reduced.get((set_id, id(x))) is x for x in present)


def mark_reduced(reduction: Reduction, gradients: list[Any]) -> list[Any]:
    set_id = reduction.process_set.process_set_id
    _reduced.update(((set_id, id(x)), x) for x in gradients if x is not None)
    return gradients


def densify(gradients: Sequence[Any]) -> list[Any]:
    return [None if x is None else tf.convert_to_tensor(x) for x in gradients]


def reduce_gradients(
    reduction: Reduction,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    keys: Sequence[object] | None = None,
    are_replicas: bool = True,
) -> list[Any]:
    """The variables `are_replicas` unless each rank has taken a local step."""

    def allreduce(tensors: list[Any], name: str, compression: Any, **_: Any) -> list[Any]:
        call = Collective(ALLREDUCE, name, reduction.process_set, reduction.op, *reduction.factors)
        return reduce_group(call, tensors, compression)

    def divide(gradient: Any) -> Any:
        return divide_by_size(gradient, reduction.process_set)

    if are_reduced(reduction, gradients) or not reduction.needed:
        return list(gradients)
    if reduction.sparse_as_dense:
        gradients = densify(gradients)
    watch = watch_variables if are_replicas else None
    reduced = reduction.reduce(
        gradients, variables, allreduce, tf.zeros, divide, keys=keys, watch=watch
    )
    return mark_reduced(reduction, reduced)


class LocalGradientAggregationHelper:
    """Sums gradients over some passes, for optimizers that can't do that themselves."""

    def __init__(self, passes: int, average: bool, sparse_as_dense: bool) -> None:
        if passes < 1:
            raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")
        self.passes = passes
        self._average = average
        self._sparse_as_dense = sparse_as_dense
        self._counter: Any = None
        self._generation: Any = None
        self._stores: dict[int, Any] = {}

    def count(self) -> tuple[Any, Any]:
        """Counts a pass. Returns whether it is its step's first pass, and whether its last."""
        if self._counter is None:
            self._counter, self._generation = (_hidden_variable((), tf.int32) for _ in range(2))
        # After an elastic reset all ranks start a step afresh, as a newcomer must.
        generation = membership(lambda: runtime.topology.generation)
        earlier = tf.where(tf.equal(_value(self._generation), generation), _value(self._counter), 0)
        with tf.control_dependencies([earlier]):
            remembered = self._generation.assign(generation)
        with tf.control_dependencies([remembered]):
            place = self._counter.assign(earlier % self.passes + 1) - 1
        return tf.equal(place, 0), tf.equal(place, self.passes - 1)

    def store_for(self, variable: Any) -> tuple[Any, Any]:
        """Returns a hidden variable of `variable`'s shape and its value, which starts as zeros."""
        if id(variable) not in self._stores:
            hidden = _hidden_variable(variable.shape, tf.as_dtype(variable.dtype).base_dtype)
            self._stores[id(variable)] = hidden
        return self._stores[id(variable)], _value(self._stores[id(variable)])

    def add(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        reduce: Callable[[list[Any]], list[Any]],
    ) -> tuple[Any, list[Any]]:
        """Returns whether this is the last pass, and the sums so far: reduced, on the last pass."""
        if not self._sparse_as_dense and any(isinstance(x, tf.IndexedSlices) for x in gradients):
            raise ValueError(
                "IndexedSlices need sparse_as_dense=True when backward_passes_per_step is above 1"
            )
        is_first, is_last = self.count()
        totals, writes = [], []
        for gradient, variable in zip(densify(gradients), variables, strict=True):
            if gradient is not None:
                store, earlier = self.store_for(variable)
                totals.append(tf.where(is_first, gradient, earlier + gradient))
                # A write inside the tf.cond() below could run before `earlier` has been read.
                writes.append(store.assign(totals[-1]))

        def with_gaps(present: list[Any]) -> list[Any]:
            remaining = iter(present)
            return [None if gradient is None else next(remaining) for gradient in gradients]

        def finish() -> list[Any]:
            reduced = reduce(with_gaps(totals))
            return [x / self.passes if self._average else x for x in reduced if x is not None]

        results = tf.nest.flatten(tf.cond(is_last, finish, lambda: totals))
        with tf.control_dependencies(writes):
            return is_last, with_gaps([tf.identity(result) for result in results])


def _hidden_variable(shape: Any, dtype: Any) -> Any:
    """A variable that is neither saved nor broadcast, as it belongs to this rank alone."""
    with tf.init_scope():
        zeros = tf.zeros(shape, dtype)
        return tf.compat.v1.Variable(zeros, trainable=False, collections=[], use_resource=True)


def _value(hidden: Any) -> Any:
    """Reads a hidden variable, which in a v1 graph no initializer has initialized."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return hidden.read_value()
    return tf.cond(hidden.is_initialized(), hidden.read_value, lambda: hidden.initial_value)
