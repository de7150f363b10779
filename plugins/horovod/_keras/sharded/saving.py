"""Saving and loading a sharded optimizer as the plain one. No file ever gets a share.

Programs save on one rank alone, so saving is no collective. It has the whole state within
gathered_state(), and otherwise leaves the optimizer's state out, with a warning.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras.src.legacy.saving import legacy_h5_format

from horovod._keras.keras3 import wrap
from horovod._keras.optimizers import is_sharded, shares_of
from horovod._keras.sharded import backends
from horovod._keras.sharded.shares import Shares
from horovod._keras.versions import inner_of

_ADVICE = (
    "Save as .keras or .weights.h5, within hvd.gathered_state(optimizer) on all ranks or after "
    "hvd.callbacks.GatherStateCallback"
)


def _first_inner(optimizer: Any) -> int:
    """A LossScaleOptimizer lists its own variables before those of the inner optimizer."""
    return len(optimizer.variables) - len(inner_of(optimizer).variables)


def whole_arrays(optimizer: Any) -> list[Any] | None:
    """The values of the plain optimizer's variables, if this rank knows them."""
    shares = shares_of(optimizer)
    if (slots := shares.whole() if shares else {}) is None:
        return None
    return [
        np.array(slots[index]) if index in slots else variable.numpy()
        for index, variable in enumerate(optimizer.variables, -_first_inner(optimizer))
    ]


def _save_own_variables(original: Any, optimizer: Any, store: Any) -> None:
    if not shares_of(optimizer):
        original(optimizer, store)
    elif (arrays := whole_arrays(optimizer)) is not None:
        for index, array in enumerate(arrays):
            store[str(index)] = array
    elif optimizer is inner_of(optimizer):
        print(
            "hvd: warning: saved without the state of the sharded optimizer, of which this rank "
            f"has only a share. {_ADVICE}.",
            file=sys.stderr,
        )


def _load_own_variables(original: Any, optimizer: Any, store: Any) -> None:
    count = len(optimizer.variables)
    if not shares_of(optimizer) or len(store.keys()) != count:
        original(optimizer, store)  # Which skips a wrong number of variables, with a warning.
    else:
        optimizer.set_weights([store[str(index)] for index in range(count)])


def _set_weights(original: Any, optimizer: Any, weights: Sequence[Any]) -> None:
    if not (shares := shares_of(optimizer)):
        return original(optimizer, weights)  # type: ignore[no-any-return]
    variables = dict(enumerate(optimizer.variables, -_first_inner(optimizer)))
    shapes = {index: backends.shape_of(it) for index, it in variables.items()}
    shapes |= {index: slot.shape for index, slot in shares.slots.items()}
    if (given := [tuple(np.shape(it)) for it in weights]) != [*shapes.values()]:
        raise ValueError(
            "a sharded optimizer takes the whole state of the plain one, with the shapes "
            f"{[*shapes.values()]}, not {given}"
        )
    arrays = dict(zip(variables, weights, strict=True))
    for index in variables.keys() - shares.slots.keys():
        variables[index].assign(arrays[index])
    shares.load(arrays)


class Saving:
    def save_own_variables(self, store: Any) -> None:
        _save_own_variables(self._plain("save_own_variables"), self, store)

    def load_own_variables(self, store: Any) -> None:
        _load_own_variables(self._plain("load_own_variables"), self, store)

    def set_weights(self, weights: Sequence[Any]) -> None:
        _set_weights(self._plain("set_weights"), self, weights)

    def _plain(self: Any, name: str) -> Any:
        return getattr(self._hvd_base, name)


wrap(keras.optimizers.LossScaleOptimizer, "save_own_variables")(_save_own_variables)
wrap(keras.optimizers.LossScaleOptimizer, "load_own_variables")(_load_own_variables)
wrap(keras.optimizers.LossScaleOptimizer, "set_weights")(_set_weights)


# The ways below read the optimizer's variables directly.


def _refusal(what: str) -> ValueError:
    return ValueError(f"{what} would hold only a share of a sharded optimizer's state. {_ADVICE}")


@wrap(legacy_h5_format, "save_model_to_hdf5")
def _save_model_to_hdf5(
    original: Any, model: Any, filepath: Any, overwrite: bool = True, include_optimizer: bool = True
) -> Any:
    if include_optimizer and is_sharded(getattr(model, "optimizer", None)):
        raise _refusal("without include_optimizer=False, a .h5 model")
    return original(model, filepath, overwrite, include_optimizer)


def _get_state_tree(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if is_sharded(getattr(model, "optimizer", None)):
        raise _refusal("get_state_tree()")
    return original(model, *args, **kwargs)


if hasattr(keras.Model, "get_state_tree"):
    wrap(keras.Model, "get_state_tree")(_get_state_tree)


def keep_from_checkpoints(shares: Shares) -> None:
    """Makes TensorFlow's own checkpoints refuse the slots."""
    for slot in shares.slots.values():
        if hasattr(slot.variable, "_serialize_to_tensors"):
            slot.variable.__class__ = _unsaveable(slot.variable.__class__)


@functools.cache
def _unsaveable(cls: type) -> type:
    def refuse(*_: Any) -> None:
        raise _refusal("a TensorFlow checkpoint or SavedModel")

    return type(cls.__name__, (cls,), {"_serialize_to_tensors": refuse})
