"""Elastic training for frameworks whose state is a list of variables, run in compiled graphs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from horovod.common import basics, elastic
from horovod.common.arrays import broadcast_arrays
from horovod.common.exceptions import HorovodInternalError, HorovodMismatchError
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.runtime import runtime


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

    def _arrays(self) -> dict[str, Any]:
        variables = self._variables()
        return dict(zip(variables, map(np.array, self._read([*variables.values()])), strict=True))

    def save(self) -> None:
        self._saved_arrays = self._arrays()
        super().save()

    def restore(self) -> None:
        """A variable that was made since the last commit keeps its value until the next sync()."""
        variables, saved = self._variables(), self._saved_arrays
        keys = [key for key, x in variables.items() if key in saved and _fits(x, saved[key].shape)]
        # Copies, since a framework may take over an array's memory and then change it.
        self._write([variables[key] for key in keys], [saved[key].copy() for key in keys])
        super().restore()

    def sync(self) -> None:
        # All that can fail comes before the first write, so that no commit is left half replaced.
        variables, arrays = self._receive()
        super().sync()
        self._write(variables, arrays)
        self._saved_arrays = self._arrays()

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
        if dtype != dtypes[key] or not _fits(variable, shape):
            raise ValueError(f"{key} is {dtype} {variable.shape}, not {dtypes[key]} {shape}")


def _is_programs_answer(error: Exception) -> bool:
    """Whether the program caught a failure, and raised an error of its own in its place."""

    def may_be_failure(each: BaseException | None) -> bool:
        package = type(each).__module__.partition(".")[0]
        return isinstance(each, HorovodInternalError) or package in ("tensorflow", "jax", "jaxlib")

    return may_be_failure(error.__context__) and not may_be_failure(error)


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Makes func(state, ...) start again from the last commit after a failure or a resize."""

    @functools.wraps(func)
    def translating(*args: Any, **kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except HorovodInternalError:
            raise
        except Exception as error:
            # A graph hides a failed collective inside one of the framework's own errors.
            if not runtime.session.reported_end() or _is_programs_answer(error):
                raise
            runtime.session.check()  # Raises with the cause, unless a rank left in good order.
            raise HorovodInternalError(str(error)) from error

    return elastic.run(translating)
