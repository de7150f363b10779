"""Describes tensors that the native extension can't read through DLPack."""

import array
import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from horovod.common._native import Op
from horovod.common.constants import CPU, DTYPE_NAMES, DTYPES

# hvd's CUDA kernels can't read the tensors of an older GPU.
OLDEST_COMPUTE_CAPABILITY = (7, 5)


class View(NamedTuple):
    """A tensor's memory. An adapter may submit one in place of a tensor."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int] | None  # In elements. None means row-major.
    dtype: int
    device: int = CPU
    stream: int = 0
    owner: object = None


def dtype_code(name: str) -> int:
    if name not in DTYPES:
        raise ValueError(f"dtype {name} is not supported: use one of {', '.join(DTYPES)}")
    return DTYPES[name]


@functools.singledispatch
def describe(tensor: Any) -> View:
    """Describes a NumPy array. Adapters register their own types."""
    if not hasattr(tensor, "__array_interface__") or not hasattr(tensor, "flags"):
        raise ValueError(f"expected a tensor, not {type(tensor).__name__}")
    if not (tensor.dtype.isnative and tensor.flags.aligned):
        raise ValueError("the array must be aligned and in this machine's byte order: copy it")
    dtype = dtype_code(tensor.dtype.name)
    strides = None
    if not tensor.flags.c_contiguous:
        if any(stride % tensor.itemsize for stride in tensor.strides):
            raise ValueError("the array's strides must be whole elements: copy it")
        strides = [stride // tensor.itemsize for stride in tensor.strides]
    return View(tensor.ctypes.data, tensor.shape, strides, dtype)


@describe.register
def _describe_view(view: View) -> View:
    return view


_ARRAY_DTYPES = {"B": "uint8", "i": "int32", "q": "int64", "f": "float32", "d": "float64"}


@describe.register(array.array)
def _describe_array(numbers: "array.array[Any]") -> View:
    address, count = numbers.buffer_info()
    name = _ARRAY_DTYPES[numbers.typecode]
    return View(address, (count,), None, DTYPES[name])


@describe.register
def _describe_bytes(data: bytes) -> View:
    """Bytes are immutable, so they may serve only as inputs."""
    address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
    return View(address, (len(data),), None, DTYPES["uint8"])


def output_memory(op: Op, index: int = 0, itemsize: int = 1) -> memoryview:
    """The bytes of a CPU result that libhvd allocated, without a copy."""
    address, shape, _, _ = op.output_layout(index)
    size = math.prod(shape) * itemsize
    if size == 0:
        return memoryview(bytearray())
    memory = (ctypes.c_ubyte * size).from_address(address)
    memory.owner = op  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def output_array(op: Op, index: int = 0) -> Any:
    """output_memory() as a NumPy array. For bfloat16, import ml_dtypes first."""
    import numpy as np

    _, shape, code, _ = op.output_layout(index)
    dtype = np.dtype(DTYPE_NAMES[code])
    return np.frombuffer(output_memory(op, index, dtype.itemsize), dtype).reshape(shape)
