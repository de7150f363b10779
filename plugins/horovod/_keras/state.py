"""The elastic state of a Keras model."""

from collections.abc import Sequence
from typing import Any

from horovod._keras.versions import (
    optimizer_variables,
    read_variables,
    without_tables,
    write_variables,
)
from horovod.common.elastic_variables import ArrayState


class KerasState(ArrayState):
    """Tracks a built model, its optimizer, and the keyword arguments."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("the model must be built first: call model.build(input_shape)")
        self.model = model
        self.optimizer = optimizer or getattr(model, "optimizer", None)
        if self.optimizer is not None:
            _build(self.optimizer, model.trainable_variables)
        super().__init__(**kwargs)

    def _variables(self) -> list[Any]:
        if hasattr(self.model, "state_sync"):  # On JAX, fit() keeps the values to itself.
            self.model.state_sync()
        return [*without_tables(self.model.weights), *optimizer_variables(self.optimizer)]

    def _read(self) -> Sequence[Any]:
        return read_variables(self._variables())

    def _write(self, arrays: Sequence[Any]) -> None:
        write_variables(self._variables(), arrays)


def _build(optimizer: Any, variables: list[Any]) -> None:
    """So that a newcomer has the same variables as the ranks that have taken steps."""
    if hasattr(optimizer, "_create_all_weights"):  # Keras 2's legacy optimizers.
        optimizer._create_all_weights(variables)
    elif not getattr(optimizer, "built", False):
        optimizer.build(variables)
