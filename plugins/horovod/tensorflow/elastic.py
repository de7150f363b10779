"""Elastic training with TensorFlow."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from horovod._keras.state import KerasState
from horovod._keras.versions import without_tables
from horovod.common.array_kinds import view_of
from horovod.common.elastic import ObjectState, State
from horovod.common.elastic_variables import VariableState, run
from horovod.common.matching import keyed_variables

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowKerasState(KerasState):
    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, optimizer, **kwargs)


class TensorFlowState(VariableState):
    """Tracks `variables`, by default the v1 graph's global ones, and the keyword arguments."""

    def __init__(self, variables: Any = None, session: Any = None, **kwargs: Any) -> None:
        self.variables = without_tables(
            tf.compat.v1.global_variables() if variables is None else variables
        )
        self.session = session or tf.compat.v1.get_default_session()
        super().__init__(**kwargs)

    def _variables(self) -> dict[str, Any]:
        return keyed_variables(self.variables)

    def _read(self, variables: Sequence[Any]) -> Sequence[Any]:
        if self.session is None:
            return [*map(view_of, variables)]
        return list(self.session.run(variables))

    def _write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        for variable, array in zip(variables, arrays, strict=True):
            if self.session is None:
                variable.assign(array)
            else:  # Feeding the initializer adds nothing to the graph, which may be finalized.
                self.session.run(variable.initializer, {variable.initializer.inputs[1]: array})
