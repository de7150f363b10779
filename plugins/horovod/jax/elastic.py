"""Elastic training with JAX."""

from collections.abc import Sequence
from typing import Any

import jax

from horovod.common.elastic_variables import ArrayState, run
from horovod.jax.callbacks import wait_for_callbacks
from horovod.jax.collectives import from_arrays, to_arrays

__all__ = ["JaxState", "run"]


class JaxState(ArrayState):
    """Its keyword arguments become attributes: pytrees of arrays, or plain Python values."""

    def __init__(self, **kwargs: Any) -> None:
        self._trees = [
            name
            for name, value in kwargs.items()
            if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        ]
        vars(self).update({name: kwargs.pop(name) for name in self._trees})
        super().__init__(**kwargs)

    def commit(self) -> None:
        wait_for_callbacks()
        super().commit()

    def _read(self) -> Sequence[Any]:
        return to_arrays([getattr(self, name) for name in self._trees])

    def _write(self, arrays: Sequence[Any]) -> None:
        trees = from_arrays([getattr(self, name) for name in self._trees], arrays)
        vars(self).update(zip(self._trees, trees, strict=True))
