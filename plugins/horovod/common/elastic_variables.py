"""Elastic training for frameworks whose state is a list of variables, run in compiled graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from horovod.common import basics, elastic
from horovod.common.array_kinds import kind_of
from horovod.common.arrays import broadcast_arrays
from horovod.common.durable.writing import Contents
from horovod.common.exceptions import HorovodMismatchError, HorovodStateError
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.snapshot import retake
from horovod.common.state import overwrites_commit


def from_rank_0(arrays: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns rank 0's arrays, whatever their keys, shapes and dtypes. The others' are ignored."""
    own = {key: (array.shape, array.dtype) for key, array in arrays.items()}
    specs = broadcast_object(own, name="elastic.shapes")
    if basics.rank() != 0:
        arrays = {key: np.empty(*spec) for key, spec in specs.items()}
    return dict(zip(specs, broadcast_arrays([*arrays.values()], None, root_rank=0), strict=True))


def adapt_everywhere(adapt: Callable[[], None]) -> None:
    """Calls `adapt`. If that fails on any rank, raises on all of them."""
    failure = None
    try:
        adapt()
    except Exception as error:
        failure = error
    problems = allgather_object(failure and str(failure), name="elastic.adapted")
    for rank, problem in enumerate(problems):
        if problem is not None:
            message = f"rank {rank} can't take the state of rank 0: {problem}"
            raise HorovodMismatchError(message) from failure


def _fits(variable: Any, shape: tuple[int, ...]) -> bool:
    """The shape of a TensorFlow variable may be left open."""
    is_compatible = getattr(variable.shape, "is_compatible_with", None)
    return bool(is_compatible(shape) if is_compatible else tuple(variable.shape) == shape)


class VariableState(elastic.ObjectState):
    """Keeps a copy in host memory of the variables that a subclass lists, reads and writes."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(broadcast_object, basics.rank, **kwargs)
        self._saved_arrays = self._arrays()

    def _variables(self) -> dict[str, Any]:
        """By keys that are the same in every process."""
        raise NotImplementedError

    def _read(self, variables: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def _write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        raise NotImplementedError

    def _views(self) -> dict[str, Any]:
        """These may be the variables' own memory."""
        variables = self._variables()
        return dict(zip(variables, map(np.asarray, self._read([*variables.values()])), strict=True))

    def _arrays(self, spoiled: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Copies, in the memory of `spoiled` as far as that fits."""
        return dict(retake(spoiled, self._views()))

    @overwrites_commit
    def save(self) -> None:
        self._saved_arrays = self._arrays(self._saved_arrays)
        super().save()

    def restore(self) -> None:
        """A variable that was made since the last commit keeps its value until the next sync()."""
        variables, saved = self._variables(), self._saved_arrays
        keys = [key for key, x in variables.items() if key in saved and _fits(x, saved[key].shape)]
        # Copies, since a framework may take over an array's memory and then change it.
        self._write([variables[key] for key in keys], [saved[key].copy() for key in keys])
        super().restore()

    @overwrites_commit
    def sync(self) -> None:
        # All that can fail comes before the first write, so that no commit is left half replaced.
        variables, arrays = self._receive()
        super().sync()
        self._write(variables, arrays)
        self._saved_arrays = self._arrays(self._saved_arrays)

    def _arrays_now_and_saved(self) -> tuple[Any, Any]:
        # A step that a loss scaler skips may leave a NaN in a batch norm's statistics.
        trained = {key for key, it in self._variables().items() if getattr(it, "trainable", True)}
        return {k: v for k, v in self._views().items() if k in trained}, self._saved_arrays

    def _contents(self) -> Contents:
        parts = self._parts()
        own = Contents(parts, dict, {}, tuple(parts))
        return own.joined(super()._contents())

    def _parts(self) -> dict[str, dict[str, Any]]:
        """The saved arrays, under the names of the state's attributes that they belong to."""
        return {"variables": self._saved_arrays}

    def _resume(self, checkpoint: dict[str, Any], extras: dict[str, Any]) -> None:
        self._load(checkpoint.pop("variables"))
        super()._resume(checkpoint, extras)

    def _load(self, arrays: dict[str, Any]) -> None:
        variables = self._variables()
        try:
            _check_fit(
                variables, arrays, {key: it.dtype.name for key, it in arrays.items() if kind_of(it)}
            )
        except ValueError as error:
            raise HorovodStateError(f"this program can't resume from the commit: {error}") from None
        self._write([*variables.values()], [arrays[key].copy() for key in variables])
        self._saved_arrays = arrays

    def _receive(self) -> tuple[list[Any], list[Any]]:
        """Returns this rank's variables, and rank 0's values for them."""
        variables = self._variables()
        arrays = from_rank_0(self._arrays() if basics.rank() == 0 else {})
        dtypes = {key: _dtype_name(variable) for key, variable in variables.items()}
        dtypes = broadcast_object(dtypes, name="elastic.dtypes")
        adapt_everywhere(lambda: _check_fit(variables, arrays, dtypes))
        return [*variables.values()], [arrays[key] for key in variables]


def _dtype_name(variable: Any) -> str:
    """Keras 3 gives a string. TensorFlow gives a DType, which in a v1 graph may be a reference."""
    dtype = variable.dtype
    return dtype if isinstance(dtype, str) else str(dtype.base_dtype.name)


def _check_fit(
    variables: Mapping[str, Any], arrays: Mapping[str, Any], dtypes: Mapping[str, str]
) -> None:
    if variables.keys() != arrays.keys():
        missing, extra = sorted(arrays.keys() - variables), sorted(variables.keys() - arrays)
        raise ValueError(
            f"it lacks the variables {missing[:8]}, and has {extra[:8]} besides. Build the same "
            "model and optimizer on every rank before making the state"
        )
    for key, variable in variables.items():
        dtype, shape = _dtype_name(variable), arrays[key].shape
        if dtype != dtypes.get(key, dtype) or not _fits(variable, shape):
            raise ValueError(
                f"{key} is {dtype} {variable.shape}, not {dtypes.get(key, dtype)} {shape}"
            )


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Makes func(state, ...) start again from the last commit after a failure or a resize."""
    return elastic.run(elastic.unwrapping_failures(func))
