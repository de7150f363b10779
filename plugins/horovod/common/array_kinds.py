"""What commits, state folders and guards do with arrays, whichever library they belong to."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from horovod.common import _native
from horovod.common.constants import DTYPES


class Survey(NamedTuple):
    checksum: int  # Of the values in row-major order. Equal only between arrays of one kind.
    is_finite: bool


def survey_memory(address: int, size: int, dtype: str) -> Survey:
    return Survey(*_native.survey(address, size, DTYPES.get(dtype, DTYPES["uint8"])))


class HostArray(NamedTuple):
    dtype: str  # Such as "bfloat16".
    shape: tuple[int, ...]
    data: Any  # A flat NumPy array of bytes, in row-major order.

    def survey(self) -> Survey:
        return survey_memory(self.data.ctypes.data, self.data.nbytes, self.dtype)


class ArrayKind:
    """For NumPy's arrays. An adapter derives its own, and enters it in KINDS."""

    name = "numpy"

    def is_plain(self, array: Any) -> bool:
        """Whether the methods below keep all that there is to this array."""
        return bool(array.dtype.name in DTYPES and array.dtype.isnative)

    def identity(self, array: Any) -> Hashable:
        """Equal for arrays whose copies must be one array."""
        return id(array)

    def fits(self, buffer: Any, array: Any) -> bool:
        is_alike = (buffer.shape, buffer.dtype) == (array.shape, array.dtype)
        has_same_order = buffer.flags.fnc == array.flags.fnc
        return bool(is_alike and has_same_order and buffer.flags.writeable and buffer is not array)

    def buffer_for(self, array: Any) -> Any:
        return np.empty_like(array)

    def fill(self, buffers: list[Any], arrays: list[Any]) -> None:
        for buffer, array in zip(buffers, arrays, strict=True):
            np.copyto(buffer, array)

    def concatenate(self, arrays: list[Any], axis: int) -> Any:
        return np.concatenate(arrays, axis)

    def publish(self) -> None:
        """Lets other threads read what this one has filled so far."""

    def dtype_name(self, array: Any) -> str:
        return str(array.dtype.name)

    def to_host(self, array: Any, private: bool = False) -> HostArray:
        """Unless it is to be `private`, the result may share the array's memory."""
        dense = np.array(array, order="C") if private else np.asarray(array, order="C")
        return HostArray(array.dtype.name, array.shape, dense.reshape(-1).view(np.uint8))

    def survey(self, array: Any) -> Survey:
        return self.to_host(array).survey()

    def details(self, array: Any) -> Any:
        """Plain data that from_host() needs besides the values."""
        return None

    def from_host(self, host: HostArray, details: Any) -> Any:
        if host.dtype == "bfloat16":
            import ml_dtypes  # noqa: F401
        return host.data.view(host.dtype).reshape(host.shape)


NUMPY = ArrayKind()
# By exact type, since a subclass may hold more than its values.
KINDS: dict[type, ArrayKind] = {np.ndarray: NUMPY}


def kind_of(value: Any) -> ArrayKind | None:
    kind = KINDS.get(type(value))
    return kind if kind and kind.is_plain(value) else None


def named_arrays(value: Any) -> Iterator[tuple[str, Any]]:
    """The arrays in nested dicts, lists and tuples, with paths such as "optimizer/state/0/step"."""
    above: set[int] = set()

    def walk(path: str, item: Any) -> Iterator[tuple[str, Any]]:
        if kind_of(item):
            yield path, item
        elif isinstance(item, dict | list | tuple) and id(item) not in above:
            above.add(id(item))
            for key, child in item.items() if isinstance(item, dict) else enumerate(item):
                yield from walk(f"{path}/{key}" if path else str(key), child)
            above.remove(id(item))

    return walk("", value)


def view_of(variable: Any) -> Any:
    """A TensorFlow or Keras variable as a NumPy array. On the CPU, that is its own memory."""
    value = getattr(variable, "_value", None)  # What a variable of Keras 3 wraps.
    value = variable if value is None or callable(value) else value
    if hasattr(value, "detach"):  # PyTorch's.
        tensor = value.detach()
        return NUMPY.from_host(KINDS[type(tensor)].to_host(tensor), None)
    return np.asarray(value.value() if hasattr(value, "read_value") else value)


def describe_arrays(value: Any) -> dict[str, str]:
    return {
        path: f"{KINDS[type(array)].dtype_name(array)} {list(array.shape)}"
        for path, array in named_arrays(value)
    }


def non_finite_arrays(value: Any) -> Iterator[str]:
    for path, array in named_arrays(value):
        if not KINDS[type(array)].survey(array).is_finite:
            yield path
