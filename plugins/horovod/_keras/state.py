"""The elastic state of a Keras model."""

from collections.abc import Sequence
from typing import Any

from horovod._keras import slots
from horovod._keras.optimizers import agree_on_passes
from horovod._keras.versions import inner_of, read_variables, without_tables, write_variables
from horovod.common import basics
from horovod.common.agreement import on_any_rank
from horovod.common.elastic_variables import VariableState, adapt_everywhere
from horovod.common.matching import keyed_variables
from horovod.common.objects import broadcast_object


class KerasState(VariableState):
    """Tracks a built model, its optimizer, and the keyword arguments."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("the model must be built first: call model.build(input_shape)")
        self.model = model
        self._given_optimizer = optimizer
        self._awaits_optimizer = False
        super().__init__(**kwargs)

    @property
    def optimizer(self) -> Any:
        """The optimizer that was given, or else the model's, which each compile() replaces."""
        if self._given_optimizer is None:
            return getattr(self.model, "optimizer", None)
        return self._given_optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._given_optimizer = optimizer

    def commit(self) -> None:
        self.finish_sync()
        super().commit()

    def finish_sync(self) -> None:
        """Sends the optimizer's state, if some rank had no optimizer yet during sync()."""
        if self._awaits_optimizer:
            self._write(*self._receive())
            self._saved_arrays = self._arrays() | self._saved_arrays

    def _tracked_optimizer(self) -> Any:
        """Includes the LossScaleOptimizer that compile() may have put around the optimizer."""
        if self._awaits_optimizer:
            return None
        compiled = getattr(self.model, "optimizer", None)
        return compiled if inner_of(compiled) is self.optimizer else self.optimizer

    def _weights(self) -> list[Any]:
        if hasattr(self.model, "state_sync"):  # On JAX, fit() holds the values outside the model.
            self.model.state_sync()
        return without_tables(self.model.weights)

    def _variables(self) -> dict[str, Any]:
        weights, optimizer = self._weights(), self._tracked_optimizer()
        if optimizer is not None:  # Otherwise a commit would lack the slots of the first step.
            slots.build(optimizer, self.model.trainable_variables)
        return keyed_variables(weights) | slots.optimizer_variables(optimizer, weights)

    def _read(self, variables: Sequence[Any]) -> Sequence[Any]:
        return read_variables(variables)

    def _write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        write_variables(variables, arrays)

    def _receive(self) -> tuple[list[Any], list[Any]]:
        lacks = self.optimizer is None
        self._awaits_optimizer = all(on_any_rank("elastic.has_optimizer", lacks, not lacks))
        layers = list(self.model._flatten_layers())
        own = [layer.trainable for layer in layers], self._blueprint()
        trainable, blueprint = broadcast_object(own, name="elastic.model")

        def adapt() -> None:
            if trainable != own[0] and len(trainable) == len(layers):
                self._set_trainable(layers, trainable)
            if repr(blueprint) != repr(self._blueprint()):  # A config may hold arrays.
                self._rebuild_optimizer(blueprint)

        # A rebuild on rank 0 would lose the state that it is about to send.
        adapt_everywhere(adapt if basics.rank() else lambda: None)
        agree_on_passes(self._tracked_optimizer(), root_rank=0)
        return super()._receive()

    def _blueprint(self) -> slots.Blueprint | None:
        self._variables()  # Builds the optimizer.
        optimizer = self._tracked_optimizer()
        return None if optimizer is None else slots.Blueprint.of(optimizer, self._weights())

    def _set_trainable(self, layers: list[Any], flags: list[bool]) -> None:
        # A layer passes its flag on to the layers inside it, which come later in the list.
        for layer, flag in zip(layers, flags, strict=True):
            if layer.trainable != flag:
                layer.trainable = flag
        if hasattr(self.model, "_compiled_trainable_state"):  # fit() consults this copy.
            self.model._compiled_trainable_state.update(zip(layers, flags, strict=True))
        self.model.train_function = None

    def _rebuild_optimizer(self, blueprint: slots.Blueprint) -> None:
        optimizer = self._tracked_optimizer()
        steps_in_fit = getattr(self.model, "train_function", None) is not None
        if not steps_in_fit and slots.is_in_a_traced_function(optimizer):
            raise ValueError(
                "its optimizer has other settings or variables, and can't be rebuilt, because a "
                "tf.function uses it already"
            )
        holds_inner = self._given_optimizer is not None and self._given_optimizer is not optimizer
        slots.rebuild(optimizer, blueprint, self._weights())
        if holds_inner:
            self._given_optimizer = inner_of(optimizer)
        self.model.train_function = None
