"""Runs PyTorch's CUDA build on the fake NVIDIA driver, in any job that has environment().

Tensors are real CUDA tensors. The streams, events, caching allocator, futures, DDP and autograd's
threads are PyTorch's own, over the runtime in tests/fakes/nvidia/runtime.cc. Only the kernels
differ: an operator queues its CPU kernel on the current stream, since the fake's memory is the
host's. So work that is ordered wrongly, or memory that is reused too early, gives wrong numbers.
"""

import atexit
import ctypes as c
import functools
import itertools
import os
import threading
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import Tag, Tensor

from harness import Layout, abi, fake_nvidia

needed = pytest.mark.skipif(
    not abi.FAKE_NVIDIA.exists() or torch.version.cuda is None,
    reason="needs builds of hvd and PyTorch with CUDA",
)

# These launch no kernel, so PyTorch's own code for CUDA works.
_KEPT = {"empty", "empty_strided", "is_set_to", "record_stream", "resize_", "set_", "is_pinned"}
# PyTorch registers these for all devices at once, and they choose a kernel by the device.
_GENERIC = ["aten::copy_", "aten::convolution", "aten::convolution_backward"]
_SPARSE = dict.fromkeys(["_to_sparse", "_to_sparse.sparse_dim"], "CUDA") | dict.fromkeys(
    ["_coalesce", "add.out", "sparse_mask"], "SparseCUDA"
)
_TAKE_CPU_TENSORS = {"copy_", "index", "_index_put_impl_"}
# The first two wait for a real GPU too. The CPU's generator must be used in the program's order.
_NOT_QUEUED = {Tag.data_dependent_output, Tag.dynamic_output_shape, Tag.nondeterministic_seeded}

_HostFunction = c.CFUNCTYPE(None, c.c_void_p)
_queued = {}
_numbers = itertools.count(1)
# A thread that holds the GIL must never find a stream's queue full, since its work needs the GIL.
_room = threading.Semaphore(256)


def environment(*settings, counters=None):
    """Like fake_nvidia.environment(). Each rank then calls install() as it starts."""
    harness = Path(__file__).parent
    return fake_nvidia.environment(*settings, counters=counters) | {
        "HVD_TEST_DEVICE": "cuda",
        "LD_PRELOAD": abi.FAKE_NVIDIA,
        "PYTHONPATH": f"{harness / 'fake_torch_site'}:{harness.parent}",
    }


def layout(name, hosts, extended=False, **env):
    """For a CaseTable."""
    marks = (needed, pytest.mark.extended) if extended else (needed,)
    return Layout(f"fake-{name}", hosts, environment() | env, marks)


@functools.cache
def _runtime():
    return c.CDLL(abi.FAKE_NVIDIA)


def _current_stream():
    return c.c_void_p(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


@_HostFunction
def _run_queued(number):
    try:
        _queued.pop(number)()
    except BaseException:  # As after a fault in a real kernel, nothing can go on.
        traceback.print_exc()
        os._exit(1)
    _room.release()


def queue(function):
    """Calls `function` on another thread, when the current stream gets there."""
    _room.acquire()
    _queued[number := next(_numbers)] = function
    error = _runtime().cudaLaunchHostFunc(_current_stream(), _run_queued, c.c_void_p(number))
    assert not error, f"CUDA error {error}"


def _map(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map(function, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_map(function, each) for each in value])
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _tensors_in(value):
    found = []
    _map(found.append, value)
    return found


def _on_host(tensor):
    """The same memory as a CPU tensor. Like a kernel's argument, it keeps nothing alive."""
    if tensor.is_cpu:
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if not tensor.numel():
        return alias.resize_(tensor.shape)
    memory = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), alias.device, memory.nbytes()
    )
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _zeros_like(tensor):
    if tensor.is_cpu:
        return tensor.clone()
    zeros = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    zeros.untyped_storage().fill_(0)
    return zeros


def _empty_on_gpu(like):
    return torch.empty_like(like, device="cuda")


class _Kernel:
    """One operator's kernel for CUDA."""

    def __init__(self, name):
        self._name, _, self._overload = name.removeprefix("aten::").partition(".")

    @functools.cached_property
    def _op(self):
        return getattr(getattr(torch.ops.aten, self._name), self._overload or "default")

    def __call__(self, *args, **kwargs):
        tensors = _tensors_in((args, kwargs))
        uses_host = any(tensor.is_cpu and tensor.dim() for tensor in tensors)
        if uses_host and self._name not in _TAKE_CPU_TENSORS:
            raise RuntimeError(f"{self._op} expected all tensors to be on the same device")
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), kwargs.get("device"))
        with torch.cuda.device(device):
            if self._name == "copy_" and args[0].is_pinned() and args[2:] == (True,):
                return queue(functools.partial(args[0].copy_, _on_host(args[1]))) or args[0]
            must_wait = (
                uses_host
                or (self._name == "copy_" and args[0].is_cpu)
                or not _NOT_QUEUED.isdisjoint(self._op.tags)
                or any(not out.numel() for out in _tensors_in(kwargs))  # It may be resized.
            )
            if must_wait:
                torch.cuda.current_stream().synchronize()
            elif (
                torch.cuda.is_current_stream_capturing() or not torch.cuda.current_stream().query()
            ):
                return self._run_later(args, kwargs)
            return self._run_now(args, kwargs)

    def _run_now(self, args, kwargs):
        aliases = []

        def alias(tensor):
            aliases.append((_on_host(tensor), tensor))
            return aliases[-1][0]

        def on_gpu(result):
            given = next((tensor for each, tensor in aliases if each is result), None)
            if given is not None and given.shape == result.shape:
                return given
            output = _empty_on_gpu(result) if given is None else given.resize_(result.shape)
            # Another thread may just have freed this memory, behind work that it has queued.
            target = _on_host(output)
            if torch.cuda.current_stream().query():
                target.copy_(result)
            else:
                queue(torch.inference_mode()(lambda: target.copy_(result)))
            return output

        return _map(on_gpu, self._op(*_map(alias, args), **_map(alias, kwargs)))

    def _run_later(self, args, kwargs):
        """A trial on zeros gives the shapes of the results."""
        trial_args, trial_kwargs = _map(_zeros_like, (args, kwargs))
        trial = self._op(*trial_args, **trial_kwargs)
        stand_ins = map(id, _tensors_in((trial_args, trial_kwargs)))
        given = dict(zip(stand_ins, _tensors_in((args, kwargs)), strict=True))
        outputs = _map(lambda t: given[id(t)] if id(t) in given else _empty_on_gpu(t), trial)
        targets = _tensors_in(_map(_on_host, outputs))
        args, kwargs = _map(lambda t: t.clone() if t.is_cpu else _on_host(t), (args, kwargs))
        is_new = [id(tensor) not in given for tensor in _tensors_in(trial)]

        @torch.inference_mode()
        def run():
            pairs = zip(targets, _tensors_in(self._op(*args, **kwargs)), strict=True)
            for target, result in itertools.compress(pairs, is_new):
                target.copy_(result)

        queue(run)
        return outputs


class _SparseKernel(_Kernel):
    """Waits for the stream, and works on copies."""

    def __call__(self, *args, **kwargs):
        tensors = _tensors_in((args, kwargs))
        copies = _map(Tensor.cpu, (args, kwargs))
        result = self._op(*copies[0], **copies[1])
        for copy, tensor in zip(_tensors_in(copies), tensors, strict=True):
            if copy is result:
                return (tensor if tensor.is_sparse else tensor.resize_(copy.shape)).copy_(copy)
        return result.to(tensors[0].device)


def _needs_a_kernel(name):
    if name in _GENERIC:
        return True
    if not name.startswith("aten::") or name[6:].partition(".")[0] in _KEPT:
        return False
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
        return False
    returns = torch._C._get_schema(*name.partition(".")[::2]).returns
    return not any(each.alias_info and not each.alias_info.is_write for each in returns)  # A view.


def _hide_kernels_from_the_compiler():
    """A real kernel has no Python frames, which torch.compile would rewrite."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for kernel in (_Kernel, _SparseKernel):
        frames.set_code_exec_strategy(kernel.__call__.__code__, skip)


@functools.cache
def install():
    """The cache keeps the returned library alive, and with it the kernels."""
    _hide_kernels_from_the_compiler()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in filter(_needs_a_kernel, torch._C._dispatch_get_all_op_names()):
            library.impl(name, _Kernel(name), "CUDA")
        for name, key in _SPARSE.items():
            library.impl(name, _SparseKernel(name), key)
    torch.backends.cudnn.enabled = False
    torch.cuda.device_count = torch._C._cuda_getDeviceCount  # PyTorch would ask NVML.
    torch.cuda._sleep = lambda cycles: queue(functools.partial(time.sleep, cycles / 2e9))
    torch.cuda.is_bf16_supported = lambda **_: True
    torch.cuda._queued_calls.clear()  # These check the GPU's architecture.
    atexit.register(lambda: torch.cuda.is_initialized() and torch.cuda.synchronize())
    return library
