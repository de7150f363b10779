"""libhvd's C ABI for NumPy arrays, in host memory, on a fake GPU or on a real one.

Ranks that use it start in a fraction of the time that a framework takes.
"""

import atexit
import ctypes as c
import functools
import importlib.util
import os
from pathlib import Path

import numpy as np

PACKAGE = Path(importlib.util.find_spec("horovod").origin).parent
FAKE_GPU = Path(__file__).parents[2] / "bazel-bin/tests/fakes/libfake_gpu.so"
FAKE_NVIDIA = FAKE_GPU.parent / "nvidia/libcuda.so.1"
# The real CUDA library, over a fake driver and a fake NCCL.
ON_FAKE_NVIDIA = {
    "HVD_TEST_MEMORY": "cuda",
    "LD_LIBRARY_PATH": FAKE_NVIDIA.parent,
    "HVD_NCCL_LIBRARY": FAKE_NVIDIA,
}

BFLOAT16 = np.dtype([("bits", np.uint16)])
DTYPES = [
    *map(np.dtype, ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2"]),
    BFLOAT16,
    *map(np.dtype, ["f4", "f8", "?", "c8", "c16"]),
]
AVERAGE, SUM, ADASUM, MIN, MAX, PRODUCT = range(6)
ALLREDUCE, ALLGATHER, BROADCAST, ALLTOALL, REDUCESCATTER, BARRIER, JOIN, ADD, REMOVE = range(9)
GATHER, SCATTER, REDUCE, REDUCE_SHARES, GATHER_SHARES = range(10, 15)
OK, PENDING, INVALID, MISMATCH, UNSUPPORTED, OUT_OF_MEMORY, SHUT_DOWN, FAILED = range(8)
CPU = -1
WILL_WAIT = 1


def convert(values, dtype):
    """For values that `dtype` holds exactly."""
    if dtype != BFLOAT16:
        return np.asarray(values).astype(dtype)
    bits = np.asarray(values, np.float32).view(np.uint32) >> 16
    return np.asarray(bits).astype(np.uint16).view(BFLOAT16)


def _fields(**types):
    return type("Struct", (c.Structure,), {"_fields_": list(types.items())})


_Numbers = c.POINTER(c.c_int64)
_Tensor = _fields(
    data=c.c_void_p, shape=_Numbers, strides=_Numbers, ndim=c.c_int, dtype=c.c_int, device=c.c_int
)
_Request = _fields(
    struct_size=c.c_size_t,
    kind=c.c_int,
    process_set=c.c_int,
    name=c.c_char_p,
    tensor_count=c.c_int,
    inputs=c.POINTER(_Tensor),
    outputs=c.POINTER(_Tensor),
    reduce_op=c.c_int,
    prescale=c.c_double,
    postscale=c.c_double,
    root_rank=c.c_int,
    values=_Numbers,
    value_count=c.c_int,
    join_device=c.c_int,
    stream=c.c_void_p,
    flags=c.c_uint32,
)


def _numbers(values):
    return (c.c_int64 * len(values))(*values)


def _pointer(array):
    return c.c_void_p(array.ctypes.data)


class Host:
    """Memory is a contiguous array's, and a subclass keeps a copy of it on a GPU."""

    ordinal, stream = CPU, None

    def upload(self, array):
        """Returns the address of a copy, and what must be kept while that is in use."""
        copy = array.copy()
        return copy.ctypes.data, copy

    def download(self, address, array):
        c.memmove(_pointer(array), address, array.nbytes)


class FakeGpu(Host):
    def __init__(self, ordinal):
        self.ordinal = ordinal
        self._fake = c.CDLL(os.environ["HVD_CUDA_LIBRARY"])
        self._fake.fake_stream_create.restype = c.c_void_p
        self.stream = c.c_void_p(self._fake.fake_stream_create())

    def _copy(self, to, source, size, delay):
        self._fake.fake_stream_copy(self.stream, to, source, c.c_size_t(size), delay)

    def upload(self, array):
        source, copy = array.copy(), np.zeros_like(array)
        self._copy(_pointer(copy), _pointer(source), array.nbytes, 500)
        return copy.ctypes.data, _Release(self.synchronize, source, copy)

    def download(self, address, array):
        self._copy(_pointer(array), c.c_void_p(address), array.nbytes, 0)
        self.synchronize()

    def synchronize(self):
        self._fake.fake_stream_synchronize(self.stream)


class Cuda(Host):
    def __init__(self, ordinal):
        self._driver = c.CDLL("libcuda.so.1")
        count, context, self.stream = c.c_int(), c.c_void_p(), c.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGetCount", c.byref(count))
        self.ordinal = ordinal % count.value
        self._call("cuDevicePrimaryCtxRetain", c.byref(context), self.ordinal)
        self._call("cuCtxSetCurrent", context)
        self._call("cuStreamCreate", c.byref(self.stream), 1)

    def _call(self, name, *arguments):
        assert (code := getattr(self._driver, name)(*arguments)) == 0, f"{name}: error {code}"

    def upload(self, array):
        address, size = c.c_void_p(), c.c_size_t(array.nbytes)
        self._call("cuMemAllocAsync", c.byref(address), c.c_size_t(size.value or 1), self.stream)
        self._call("cuMemcpyHtoDAsync_v2", address, _pointer(array), size, self.stream)
        return address.value, _Release(lambda: self._driver.cuMemFreeAsync(address, self.stream))

    def download(self, address, array):
        size = c.c_size_t(array.nbytes)
        self._call("cuMemcpyDtoHAsync_v2", _pointer(array), c.c_void_p(address), size, self.stream)
        self.synchronize()

    def synchronize(self):
        self._call("cuStreamSynchronize", self.stream)


class _Release:
    def __init__(self, action, *kept):
        self._action, self._kept = action, kept

    def __del__(self):
        self._action()


class Error(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


class Operation:
    def __init__(self, session, arrays, view, in_place, request):
        self._session, self._library, self._handle = session, session.library, c.c_void_p()
        self._arrays = [np.asarray(array, order="C") for array in arrays]
        self._in_place = in_place
        self._memory = [session.device.upload(array) for array in self._arrays]
        tensors = (_Tensor * len(arrays))()
        for index, (array, (address, _)) in enumerate(zip(self._arrays, self._memory, strict=True)):
            seen = view(array) if view else array
            tensors[index] = _Tensor(
                address + seen.ctypes.data - array.ctypes.data,
                _numbers(seen.shape),
                _numbers([stride // array.itemsize for stride in seen.strides]),
                seen.ndim,
                DTYPES.index(array.dtype),
                session.device.ordinal,
            )
        request.tensor_count, request.inputs = len(arrays), tensors
        request.outputs = tensors if in_place else None
        session.check(
            self._library.hvd_submit(session.handle, c.byref(request), c.byref(self._handle))
        )

    def __del__(self):
        self._library.hvd_op_free(self._handle)

    def address(self, index):
        return self._memory[index][0]

    def wait_until_queued(self):
        """Of an operation on a GPU, which may not have begun it yet."""
        self._session.check(self._library.hvd_wait(self._handle, -1))

    def wait(self):
        """Returns the results; of an operation in place, the whole arrays."""
        device = self._session.device
        status = self._library.hvd_wait(self._handle, -1)
        self._library.hvd_op_order_stream(self._handle, device.stream)
        self._session.check(status)
        self.value = self._library.hvd_op_value(self._handle)
        results = []
        for index, array in enumerate(self._arrays):
            address, shape = self.address(index), array.shape
            if not self._in_place:
                output = _Tensor()
                self._session.check(
                    self._library.hvd_op_output(self._handle, index, c.byref(output))
                )
                address, shape = output.data, output.shape[: output.ndim]
            results.append(np.empty(shape, array.dtype))
            device.download(address, results[-1])
        return results


class Session:
    """HVD_TEST_MEMORY is host, fake or cuda. HVD_TEST_GPUS gives each rank's GPU, as in "001".

    HVD_TEST_FLAGS are those of every request.
    """

    def __init__(self):
        self.library = c.CDLL(PACKAGE / "lib/libhvd.so")
        self.library.hvd_last_error.restype = c.c_char_p
        self.library.hvd_session_topology.restype = c.POINTER(c.c_int)
        self._flags = int(os.environ.get("HVD_TEST_FLAGS", 0))
        self.handle = c.c_void_p()
        self.check(self.library.hvd_init(None, c.byref(self.handle)))
        self.rank, self.size, local_rank = self.library.hvd_session_topology(self.handle)[:3]
        gpus = os.environ.get("HVD_TEST_GPUS")
        gpu = {"fake": FakeGpu, "cuda": Cuda}.get(os.environ.get("HVD_TEST_MEMORY"))
        self.device = gpu(int(gpus[self.rank]) if gpus else local_rank) if gpu else Host()

    def close(self):
        self.library.hvd_shutdown(self.handle)

    def check(self, status):
        if status != OK:
            raise Error(status, self.library.hvd_last_error().decode(errors="replace"))

    def vouch(self):
        self.check(self.library.hvd_session_check(self.handle))

    def submit(self, kind, *arrays, name=None, values=None, view=None, in_place=False, **fields):
        """`view` picks the part of each array that takes part. `fields` are hvd_request's."""
        request = _Request(
            **{"prescale": 1, "postscale": 1, "reduce_op": SUM, "flags": self._flags, **fields},
            struct_size=c.sizeof(_Request),
            kind=kind,
            name=name and name.encode(),
            values=None if values is None else _numbers(values),
            value_count=len(values or ()),
            join_device=self.device.ordinal,
            stream=self.device.stream,
        )
        return Operation(self, arrays, view, in_place, request)

    def run(self, kind, array, **options):
        return self.submit(kind, array, **options).wait()[0]

    def value(self, kind, **options):
        operation = self.submit(kind, **options)
        operation.wait()
        return operation.value


@functools.cache
def shared_session():
    """One session for all that a process does."""
    session = Session()
    atexit.register(session.close)
    return session
