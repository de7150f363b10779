"""PyTorch's tensors, for commits, state folders and guards."""

import contextlib
import threading
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from horovod.common.array_kinds import KINDS, ArrayKind, HostArray, Survey, survey_memory
from horovod.torch.streams import on_stream
from horovod.torch.tensors import name_of, resolved

_WORDS = {1: torch.int8, 2: torch.int16}


def survey_on_gpu(tensor: Tensor) -> Tensor:
    """A checksum, and 1 if all values are finite. They are only queued, on the current stream."""
    values = resolved(tensor.detach()).reshape(-1)
    checksum = values.view(_WORDS.get(values.element_size(), torch.int32)).sum(dtype=torch.int32)
    if values.is_complex():
        values = torch.view_as_real(values)
    if not values.is_floating_point() or not values.numel():
        return torch.stack([checksum, torch.ones_like(checksum)])
    # Unlike isfinite(), this allocates nothing of the tensor's size. Infinity times 0 is NaN.
    return torch.stack([checksum, torch.stack(values.aminmax()).mul(0).sum().eq(0).int()])


class _Tensors(ArrayKind):
    name = "torch"

    def __init__(self) -> None:
        # By GPU: a stream for other threads. A long copy would hold up the training's kernels.
        self._sides: dict[torch.device, torch.cuda.Stream] = {}
        self._gpus: set[torch.device] = set()
        self._training_thread = 0

    def is_plain(self, array: Any) -> bool:
        is_dense = array.layout is torch.strided and not (array.is_quantized or array.is_nested)
        is_here = array.is_cpu or array.is_cuda
        return is_dense and is_here and not (array.requires_grad or vars(array))

    def identity(self, array: Any) -> Hashable:
        """A state_dict has a view of its own for each name of a tied parameter."""
        is_lazy = array.is_conj() or array.is_neg()
        if is_lazy or not (address := array.data_ptr()):
            return id(array)
        return address, array.shape, array.stride(), array.dtype

    def fits(self, buffer: Any, array: Any) -> bool:
        return bool(
            buffer.layout is torch.strided
            and not (buffer.requires_grad or buffer.is_nested or vars(buffer))
            and buffer.shape == array.shape
            and buffer.stride() == array.stride()
            and buffer.dtype is array.dtype
            and buffer.device == array.device
            and buffer.data_ptr() != array.data_ptr()  # A module may keep what it has loaded.
        )

    def buffer_for(self, array: Any) -> Any:
        with torch.inference_mode(False):  # Or no later commit outside that mode could fill it.
            return torch.empty_like(array)

    def fill(self, buffers: list[Any], arrays: list[Any]) -> None:
        if not (gpus := {buffer.device for buffer in buffers if buffer.is_cuda}):
            torch._foreach_copy_(buffers, arrays)
            return
        self._gpus |= gpus
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer.copy_(array)

    def concatenate(self, arrays: list[Any], axis: int) -> Any:
        return torch.cat([array.to(arrays[0].device) for array in arrays], axis)

    def publish(self) -> None:
        self._training_thread = threading.get_ident()
        for device in self._gpus:
            if device not in self._sides:
                self._sides[device] = torch.cuda.Stream(device)
            self._sides[device].wait_stream(torch.cuda.current_stream(device))

    def _stream_for(self, array: Any) -> AbstractContextManager[None]:
        side = self._sides.get(array.device)
        is_training = threading.get_ident() == self._training_thread
        return contextlib.nullcontext() if side is None or is_training else on_stream(side)

    def dtype_name(self, array: Any) -> str:
        return name_of(array.dtype)

    def to_host(self, array: Any, private: bool = False) -> HostArray:
        dense = resolved(array.detach())
        if private or not (dense.is_cpu and dense.is_contiguous()):
            with self._stream_for(array):
                dense = torch.empty(array.shape, dtype=array.dtype, device="cpu").copy_(dense)
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        return HostArray(self.dtype_name(array), tuple(array.shape), data)

    def survey(self, array: Any) -> Survey:
        if array.is_cpu and array.is_contiguous() and not (array.is_conj() or array.is_neg()):
            return survey_memory(array.data_ptr(), array.nbytes, self.dtype_name(array))
        if array.is_cpu:
            return super().survey(array)
        with self._stream_for(array):
            checksum, is_finite = survey_on_gpu(array).tolist()
        return Survey(checksum, bool(is_finite))

    def details(self, array: Any) -> Any:
        """Fused optimizers rely on state that is laid out like its parameter."""
        return torch.empty_like(array, device="meta").stride(), array.device.type

    def from_host(self, host: HostArray, details: Any) -> Any:
        dtype = getattr(torch, host.dtype)
        if not host.data.size:
            values = torch.empty(host.shape, dtype=dtype, device="cpu")
        else:
            values = torch.from_numpy(host.data).view(dtype).reshape(host.shape)
        strides, device = details or (values.stride(), "cpu")
        device = device if torch.cuda.is_available() else "cpu"
        return torch.empty_strided(host.shape, strides, dtype=dtype, device=device).copy_(values)


KINDS[Tensor] = _Tensors()
