"""Each framework's collectives behind one NumPy interface, in each way that they can run."""

import ctypes
import importlib
import math
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import horovod
from horovod.common import constants
from horovod.common.constants import DTYPE_NAMES

MXNET_PATH = os.pathsep.join([str(Path(sys.prefix, "mxnet")), str(Path(__file__).parent.parent)])


def leaves(result):
    return list(result) if isinstance(result, (list, tuple)) else [result]


class Adapter:
    """call() takes an array, or a list for a group, and returns a list of arrays."""

    dtypes = DTYPE_NAMES
    modes = ("eager",)

    def __init__(self):
        self.hvd = importlib.import_module(f"horovod.{type(self).__name__.lower()}")
        self.hvd.init(process_sets="dynamic")
        self.rank, self.size = self.hvd.rank(), self.hvd.size()
        self.add_process_set = self.hvd.add_process_set
        self.remove_process_set = self.hvd.remove_process_set

    def errors(self, mode, kind):
        internal = self.hvd.HorovodInternalError
        return {"invalid": ValueError, "unsupported": NotImplementedError}.get(kind, internal)

    def call(self, mode, collective, given, **settings):
        grouped = isinstance(given, list)
        function = self.function(collective, grouped)

        def run(*tensors):
            return leaves(function(list(tensors) if grouped else tensors[0], **settings))

        results = getattr(self, mode)(run, [self.tensor(array) for array in leaves(given)])
        return [self.array(result) for result in results]

    def function(self, collective, grouped):
        return getattr(self.hvd, "grouped_" * grouped + collective)

    def eager(self, run, tensors):
        return run(*tensors)

    array = staticmethod(np.asarray)


class Torch(Adapter):
    def __init__(self):
        super().__init__()
        self.dtypes = [name for name in DTYPE_NAMES if hasattr(sys.modules["torch"], name)]

    def tensor(self, array):
        import torch

        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def array(self, tensor):
        import torch

        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view("bfloat16")
        return tensor.numpy()


class TensorFlow(Adapter):
    modes = ("eager", "traced", "session")

    def __init__(self):
        super().__init__()
        self.tf = importlib.import_module("tensorflow")

    def errors(self, mode, kind):
        errors = self.tf.errors
        return {
            "invalid": errors.InvalidArgumentError,
            "mismatch": errors.FailedPreconditionError,
            "unsupported": errors.UnimplementedError,
            "wrong op": errors.AbortedError,
        }[kind]

    def tensor(self, array):
        return array

    def eager(self, run, arrays):
        return run(*map(self.tf.constant, arrays))

    def traced(self, run, arrays):
        return self.tf.function(run, autograph=False)(*map(self.tf.constant, arrays))

    def session(self, run, arrays):
        v1 = self.tf.compat.v1
        with v1.Graph().as_default(), v1.Session() as session:
            inputs = [v1.placeholder(array.dtype, [None] * array.ndim) for array in arrays]
            return session.run(run(*inputs), dict(zip(inputs, arrays, strict=True)))


class Jax(Adapter):
    modes = ("eager", "jit")

    def __init__(self):
        super().__init__()
        self.jax = importlib.import_module("jax")
        self.jax.config.update("jax_enable_x64", True)
        self.tensor = self.jax.device_put

    def errors(self, mode, kind):
        return super().errors(mode, kind), self.jax.errors.JaxRuntimeError

    def function(self, collective, grouped):
        return getattr(self.hvd, collective)

    def jit(self, run, tensors):
        return self.jax.jit(run)(*tensors)


class MXNet(Adapter):
    dtypes = ("uint8", "int8", "int32", "int64", "float16", "float32", "float64", "bool")

    def tensor(self, array):
        import mxnet as mx

        with mx.np_shape(True):
            return mx.np.array(array, dtype=array.dtype)

    def array(self, tensor):
        return tensor.asnumpy()


class CppError(Exception):
    pass


class CppInvalid(CppError):
    pass


class CppMismatch(CppError):
    pass


class CppUnsupported(CppError):
    pass


class Cpp(Adapter):
    """hvd.hpp, through cpp_adapter.cc, which is built with the package's pkg-config file."""

    RECEIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)

    def __init__(self):
        env = os.environ | {"PKG_CONFIG_PATH": f"{horovod.__path__[0]}/lib/pkgconfig"}
        flags = subprocess.check_output(
            ["pkg-config", "--cflags", "--libs", "hvd"], env=env, text=True
        )
        compiler = ["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        source = Path(__file__).with_name("cpp_adapter.cc")
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(
                [*compiler, source, "-o", f"{folder}/a.so", *shlex.split(flags)], check=True
            )
            self.library = ctypes.CDLL(f"{folder}/a.so")
        self.library.Message.restype = ctypes.c_char_p
        self.rank, self.size = self.library.Rank(), self.library.Size()
        self.remove_process_set = self.library.RemoveProcessSet

    def add_process_set(self, ranks):
        return self.library.AddProcessSet(self._numbers(ranks), len(ranks))

    def errors(self, mode, kind):
        return {"invalid": CppInvalid, "unsupported": CppUnsupported}.get(kind, CppMismatch)

    def call(self, mode, collective, given, **settings):
        arrays = [array.copy() for array in leaves(given)]
        results = self._run(getattr(constants, collective.upper()), arrays, **settings)
        return results[: len(arrays) + ("splits" in settings)] or arrays

    def _run(
        self, kind, arrays, name, op=0, prescale_factor=1, postscale_factor=1, root_rank=0,
        splits=(), process_set=0,
    ):  # fmt: skip
        results = []

        def receive(data, dimensions, count):
            dtype = arrays[0].dtype if len(results) < len(arrays) else np.dtype(np.int32)
            shape = dimensions[:count]
            content = ctypes.string_at(data, math.prod(shape) * dtype.itemsize)
            results.append(np.frombuffer(content, dtype).reshape(shape))

        # For each tensor: its address, its number of dimensions, and the dimensions.
        described = [n for x in arrays for n in (x.ctypes.data, x.ndim, *x.shape)]
        status = self.library.Call(
            kind, DTYPE_NAMES.index(arrays[0].dtype.name), self._numbers(described), len(arrays),
            name.encode(), op, ctypes.c_double(prescale_factor), ctypes.c_double(postscale_factor),
            root_rank, self._numbers(splits), len(splits), process_set, self.RECEIVE(receive),
        )  # fmt: skip
        if status:
            error = {2: CppInvalid, 3: CppMismatch, 4: CppUnsupported}.get(status, CppError)
            raise error(self.library.Message().decode())
        return results

    @staticmethod
    def _numbers(values):
        return (ctypes.c_int64 * len(values))(*values)
