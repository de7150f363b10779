"""Elastic training for frameworks whose state is a list of variables, run in compiled graphs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from horovod.common import basics, elastic, objects
from horovod.common.arrays import broadcast_arrays
from horovod.common.exceptions import HorovodInternalError


class ArrayState(elastic.ObjectState):
    """Keeps a copy in host memory of the arrays that a subclass reads and writes."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(objects.broadcast_object, basics.rank, **kwargs)
        self._save_arrays()

    def _read(self) -> Sequence[Any]:
        raise NotImplementedError

    def _write(self, arrays: Sequence[Any]) -> None:
        raise NotImplementedError

    def _save_arrays(self) -> None:
        self._saved_arrays = [np.array(value) for value in self._read()]

    def save(self) -> None:
        self._save_arrays()
        super().save()

    def restore(self) -> None:
        # Copies, since a framework may take over an array's memory and then change it.
        self._write([array.copy() for array in self._saved_arrays])
        super().restore()

    def sync(self) -> None:
        arrays = list(broadcast_arrays(self._read(), root_rank=0))
        super().sync()
        self._write(arrays)
        self._save_arrays()


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Makes func(state, ...) start again from the last commit after a failure or a resize."""

    @functools.wraps(func)
    def translating(*args: Any, **kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except HorovodInternalError:
            raise
        except Exception as error:
            # A graph passes on only the text of an error, inside one of the framework's own.
            lines = [line for line in str(error).splitlines() if "HorovodInternalError" in line]
            if not lines:
                raise
            raise HorovodInternalError(lines[-1].strip()) from error

    return elastic.run(translating)
