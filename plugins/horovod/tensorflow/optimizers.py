"""The distributed gradient tape, and the wrapper for v1 optimizers."""

from typing import Any

import tensorflow as tf

from horovod.common.constants import Adasum, Average
from horovod.common.gradients import Reduction, list_layers
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.util import resolve_groups
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.gradients import LocalGradientAggregationHelper, reduce_gradients


class _Wrapper:
    """Reads and writes the attributes of `_wrapped`, apart from those given to _wrap()."""

    _wrapped: Any

    def _wrap(self, wrapped: Any, **own: Any) -> None:
        vars(self).update(own, _wrapped=wrapped)

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped":  # While being copied.
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._wrapped, name, value)


class _DistributedGradientTape(_Wrapper):
    def __init__(self, tape: Any, reduction: Reduction, local_layers: list[Any]) -> None:
        self._wrap(tape, _reduction=reduction, _local_layers=local_layers)

    def __enter__(self) -> "_DistributedGradientTape":
        self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._wrapped.__exit__(*exception)

    def register_local_source(self, source: Any) -> None:
        self._reduction.add_local(source)
        # A Keras 3 variable wraps one of TensorFlow's, and either may be given to gradient().
        if isinstance(wrapped := getattr(source, "_value", None), tf.Variable):
            self._reduction.add_local(wrapped)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        """Returns the reduced gradients, in the structure of `sources`."""
        for layer in self._local_layers:  # Not earlier: the forward pass may have built them.
            for variable in layer.trainable_weights:
                self.register_local_source(variable)
        flat = tf.nest.flatten(sources)
        gradients = self._wrapped.gradient(target, flat, output_gradients, **options)
        keys = range(len(flat)) if use_generic_names else None
        reduced = reduce_gradients(self._reduction, gradients, flat, keys)
        return tf.nest.pack_sequence_as(sources, reduced)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        """Returns two lists of (variable, gradient)."""
        flat = tf.nest.flatten(sources)
        gradients = self.gradient(target, flat, output_gradients, use_generic_names)
        pairs = list(zip(flat, gradients, strict=True))
        is_local = self._reduction.is_local
        return [x for x in pairs if is_local(x[0])], [x for x in pairs if not is_local(x[0])]


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A distributed tape that does not reduce the gradients of `local_layers`."""
    groups = resolve_groups(num_groups, groups)
    reduction = Reduction(
        compression, op, gradient_predivide_factor, groups, process_set, sparse_as_dense,
        scale_local_gradients,
    )  # fmt: skip
    return _DistributedGradientTape(gradtape, reduction, list_layers(local_layers))


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wraps a tape so that gradient() returns gradients reduced over the ranks."""
    return PartialDistributedGradientTape(
        gradtape, device_dense, device_sparse, compression, sparse_as_dense, op,
        gradient_predivide_factor, num_groups, groups, process_set, None, scale_local_gradients,
    )  # fmt: skip


class _DistributedOptimizer(_Wrapper, tf.compat.v1.train.Optimizer):
    """Has no slots of its own, so a checkpoint of it is one of the wrapped optimizer."""

    _is_last_pass: Any

    def __init__(
        self,
        optimizer: Any,
        name: str | None,
        use_locking: bool,
        reduction: Reduction,
        aggregation: LocalGradientAggregationHelper,
    ) -> None:
        self._wrap(
            optimizer,
            _optimizer=optimizer,
            _name=name or f"Distributed{type(optimizer).__name__}",
            _use_locking=use_locking,
            _reduction=reduction,
            _aggregation=aggregation,
            _is_last_pass=None,
        )

    def register_local_var(self, var: Any) -> None:
        self._reduction.add_local(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[Any]:
        gradients, variables = zip(*self._optimizer.compute_gradients(*args, **kwargs), strict=True)

        def reduce(gradients: Any) -> list[Any]:
            return reduce_gradients(self._reduction, gradients, variables)

        if self._aggregation.passes == 1:
            return list(zip(reduce(gradients), variables, strict=True))
        self._is_last_pass, sums = self._aggregation.add(gradients, variables, reduce)
        return list(zip(sums, variables, strict=True))

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> Any:
        if self._is_last_pass is None:
            return self._optimizer.apply_gradients(grads_and_vars, global_step, name)
        pairs = list(grads_and_vars)

        def apply() -> Any:
            with tf.control_dependencies([self._optimizer.apply_gradients(pairs)]):
                return tf.constant(True)

        done = tf.cond(self._is_last_pass, apply, lambda: tf.constant(False))
        # Earlier passes apply nothing, but must still add their gradients to the sums.
        with tf.control_dependencies([done, *(x for x, _ in pairs if x is not None)]):
            return tf.group(done if global_step is None else global_step.assign_add(1), tf.no_op())

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class _DistributedAdasumOptimizer(_DistributedOptimizer):
    """Steps on this rank's gradients, and after the last pass combines the ranks' steps."""

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[Any]:
        return list(self._optimizer.compute_gradients(*args, **kwargs))

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> Any:
        pairs = [pair for pair in grads_and_vars if pair[0] is not None]
        variables = [variable for _, variable in pairs]
        is_first, is_last = self._aggregation.count()
        starts = [self._start_of_step(variable, is_first) for variable in variables]
        with tf.control_dependencies(starts):
            step = self._optimizer.apply_gradients(pairs, global_step, name)
        with tf.control_dependencies([step]):
            ends = [variable.read_value() for variable in variables]

        def combine() -> list[Any]:
            deltas = [end - start for start, end in zip(starts, ends, strict=True)]
            combined = reduce_gradients(self._reduction, deltas, variables, are_replicas=False)
            return [start + delta for start, delta in zip(starts, combined, strict=True)]

        values = tf.nest.flatten(tf.cond(is_last, combine, lambda: ends))
        return tf.group([x.assign(value) for x, value in zip(variables, values, strict=True)])

    def _start_of_step(self, variable: Any, is_first_pass: Any) -> Any:
        store, kept = self._aggregation.store_for(variable)
        return tf.identity(store.assign(tf.where(is_first_pass, variable.read_value(), kept)))


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    sharded: bool = False,
) -> Any:
    """Wraps a v1 or Keras optimizer so that it applies gradients reduced over the ranks."""
    groups = resolve_groups(num_groups, groups)
    reduction = Reduction(
        compression, op, gradient_predivide_factor, groups, process_set, sparse_as_dense,
        scale_local_gradients,
    )  # fmt: skip
    passes, average = backward_passes_per_step, average_aggregated_gradients
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        from horovod._keras.optimizers import distribute

        return distribute(optimizer, reduction, passes, average, sharded)
    if sharded:
        raise ValueError(
            "sharded=True needs an optimizer of Keras 3, and this is one of TensorFlow 1"
        )
    wrapper = _DistributedAdasumOptimizer if op == Adasum else _DistributedOptimizer
    aggregation = LocalGradientAggregationHelper(passes, average, sparse_as_dense)
    return wrapper(optimizer, name, use_locking, reduction, aggregation)
