"""The distributed optimizer for Keras 3, on any back end. All of them pass through apply()."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from horovod._keras.optimizers import Distributed, is_distributed
from horovod._keras.versions import adapter, keep_xla_off
from horovod.common.gradients import Reduction, Watch

_BACKEND = keras.backend.backend()
keep_xla_off()  # horovod.tensorflow calls this too, but perhaps before Keras 3 was loaded.


def mixin_for(optimizer: Any, passes: int, average_passes: bool, base: type | None = None) -> type:
    if passes > 1 and optimizer.gradient_accumulation_steps != passes:
        if optimizer.built or optimizer.gradient_accumulation_steps:
            raise ValueError(
                "backward_passes_per_step must equal the optimizer's gradient_accumulation_steps, "
                "unless it has none and is not built yet"
            )
        optimizer.gradient_accumulation_steps = passes
    # Keras averages over the passes, while Horovod by default sums.
    members: dict[str, Any] = {"_hvd_factor": 1 if average_passes else passes}
    if passes > 1:  # Horovod counts passes, where Keras counts steps.
        members["iterations"] = property(lambda self: self._iterations)
    return type("Distributed", (base or Distributed3,), members)


class Distributed3(Distributed):
    _hvd_given_reduced = False

    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        grads = list(grads)
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        variables = trainable_variables or (self._trainable_variables if self.built else None)
        if grads and variables and len(grads) == len(variables):  # Otherwise Keras raises.
            reduced = self._hvd_given_reduced or reduced_by_tape(self._hvd_reduction, grads)
            if self._hvd_factor != 1:
                grads = [None if x is None else _dense(x) * self._hvd_factor for x in grads]
            if not reduced:
                grads = self._before_apply(grads, variables)
        return super().apply(grads, trainable_variables)  # type: ignore[misc]

    def __reduce__(self) -> Any:
        """A pickle holds the plain optimizer, as a saved model does."""
        base: Any = self._hvd_base
        return base._unpickle_model, super().__reduce__()[1]

    def _before_apply(self: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        if self.gradient_accumulation_steps:
            return list(self._reduce_on_last_pass(grads, variables))
        return list(self._reduce(grads, variables))

    def _before_unscaling(self, grads: list[Any], variables: list[Any]) -> tuple[Any, bool]:
        """Returns the gradients for a LossScaleOptimizer, and whether they are reduced."""
        return self._reduce(grads, variables), True

    def _reduce(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        reduction, hvd = self._hvd_reduction, adapter(keras)
        keys = self._gradient_keys(variables)
        if _BACKEND == "tensorflow":
            return list(hvd.gradients.reduce_gradients(reduction, grads, variables, keys))
        return reduction.reduce(
            grads, variables, hvd.grouped_allreduce, ops.zeros, keys=keys, watch=watch_variables()
        )

    def _reduce_on_last_pass(self: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        """Keras accumulates the earlier passes. The last pass reduces the sums and zeroes them."""
        if not self.built:
            with keras.name_scope(self.name):
                self.build(variables)
            self.built = True
        present = [index for index, gradient in enumerate(grads) if gradient is not None]
        owners = [variables[index] for index in present]
        sums = [self._accumulated_gradients[self._get_variable_index(x)] for x in owners]
        values = [ops.convert_to_tensor(total) for total in sums]
        own = [_dense(grads[index]) for index in present]
        is_last = ops.equal((self._iterations + 1) % self.gradient_accumulation_steps, 0)
        results = ops.cond(
            is_last,
            lambda: self._reduce([a + b for a, b in zip(own, values, strict=True)], owners),
            lambda: own,
        )
        results = keras.tree.flatten(results)
        for index, result, total, value in zip(present, results, sums, values, strict=True):
            grads[index] = result
            total.assign(ops.where(is_last, ops.zeros_like(value), value))
        return grads

    @contextlib.contextmanager
    def _given_reduced(self, are_reduced: bool) -> Iterator[None]:
        before = self._hvd_given_reduced
        self._hvd_given_reduced = before or are_reduced
        try:
            yield
        finally:
            self._hvd_given_reduced = before


def watch_variables() -> Watch:
    watch: Watch = importlib.import_module(f"horovod.{_BACKEND}.guard").watch_variables
    return watch


def _dense(gradient: Any) -> Any:
    if _BACKEND == "tensorflow":
        return adapter(keras).gradients.densify([gradient])[0]
    return gradient


def reduced_by_tape(reduction: Reduction, grads: list[Any]) -> bool:
    return _BACKEND == "tensorflow" and adapter(keras).gradients.are_reduced(reduction, grads)


def wrap(cls: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method of Keras by a function that gets the original as its first argument."""

    def install(function: Callable[..., Any]) -> None:
        original = getattr(cls, name)
        setattr(cls, name, functools.wraps(original)(lambda *a, **k: function(original, *a, **k)))

    return install


# compile() may wrap the optimizer in a LossScaleOptimizer, which skips a step whose gradients
# overflow. It must see reduced gradients, or one rank would skip a step that the others wait for.
@wrap(keras.optimizers.LossScaleOptimizer, "apply")
def _apply(original: Any, self: Any, grads: Any, trainable_variables: Any = None) -> Any:
    if not is_distributed(self):
        return original(self, grads, trainable_variables)
    variables = list(trainable_variables or self._trainable_variables)
    grads, are_reduced = self.inner_optimizer._before_unscaling(list(grads), variables)
    with self.inner_optimizer._given_reduced(are_reduced):
        return original(self, grads, variables)


@wrap(keras.optimizers.LossScaleOptimizer, "stateless_apply")
def _stateless_apply(
    original: Any, self: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
) -> Any:
    if not is_distributed(self) or not self.built:
        return original(self, optimizer_variables, grads, trainable_variables)
    # During fit() the variables have no values of their own, and the guard reads them.
    with keras.StatelessScope(
        list(zip(self._trainable_variables, trainable_variables, strict=True))
    ):
        grads, are_reduced = self.inner_optimizer._before_unscaling(
            grads, self._trainable_variables
        )
    with self.inner_optimizer._given_reduced(are_reduced):
        return original(self, optimizer_variables, grads, trainable_variables)
