"""Gradients that are reduced together, in place."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod.common._native import Op
from horovod.common.constants import ALLREDUCE
from horovod.common.process_sets import ProcessSet
from horovod.common.runtime import runtime
from horovod.torch.compression import Compression
from horovod.torch.grad_guard import raw_grad, set_raw_grad
from horovod.torch.tensors import resolved, start_sparse_allreduce

# A submission costs more than reducing a small gradient does, so neighbours go together.
_BUCKET_BYTES = 4 << 20
_BUCKET_TENSORS = 256


@dataclasses.dataclass(frozen=True)
class Settings:
    op: int
    prescale: float
    postscale: float
    compression: Any
    sparse_as_dense: bool
    process_set: ProcessSet


@dataclasses.dataclass(slots=True, eq=False)
class Slot:
    """One parameter's part in a step."""

    parameter: Tensor
    name: str
    passes: int = 0
    # Nonzero once all ranks know that the gradient is sparse. Until then it travels as a dense
    # one, since that is what a rank without a gradient would send.
    sparse_dim: int = 0
    local_sparse_dim: int = 0

    def is_trained(self) -> bool:
        return self.parameter.requires_grad or raw_grad(self.parameter) is not None


class InFlight:
    """The reductions of one step, and what remains to be done once they have finished."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.finishers: list[Callable[[], None]] = []


class Bucket:
    """Every rank submits it whole, so it matches whichever gradients each rank has produced."""

    def __init__(self, slots: Sequence[Slot], settings: Settings) -> None:
        self.slots = slots
        self.name = slots[0].name if len(slots) == 1 else f"{slots[0].name}..{slots[-1].name}"
        self.missing = len(slots)  # The gradients that have yet to complete their passes.
        self.started = False
        self._settings = settings
        self._parameters = [slot.parameter for slot in slots]
        # The CUDA streams on which gradients were accumulated, by their handles.
        self._streams: dict[int, torch.cuda.Stream] = {}

    def note_stream(self, device: int) -> None:
        """Autograd accumulates each gradient on the stream of its part of forward."""
        handle = torch._C._cuda_getCurrentRawStream(device)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(device)

    def _await_other_streams(self) -> None:
        """A submission is ordered only after the current stream."""
        current = torch.cuda.current_stream(self._parameters[0].device)
        for handle, stream in self._streams.items():
            if handle != current.cuda_stream:
                current.wait_stream(stream)
        self._streams.clear()

    def reset(self) -> None:
        self.missing, self.started = len(self.slots), False
        for slot in self.slots:
            slot.passes = 0

    def start(self, flight: InFlight) -> None:
        self.started = True
        settings = self._settings
        if self._streams:
            self._await_other_streams()
        tensors = list(map(raw_grad, self._parameters))
        if settings.compression is not Compression.none or not self._are_plain(tensors):
            with torch.no_grad():
                prepared = [self._prepare(slot, flight) for slot in self.slots if slot.is_trained()]
            tensors = [tensor for tensor in prepared if tensor is not None]
        if tensors:
            set_id = settings.process_set.process_set_id
            how = self.name, set_id, settings.op, settings.prescale, settings.postscale
            flight.ops.append(runtime.session.submit(ALLREDUCE, tensors, tensors, *how))

    def _are_plain(self, gradients: list[Tensor | None]) -> bool:
        for slot, gradient in zip(self.slots, gradients, strict=True):
            if gradient is None or slot.sparse_dim or gradient.is_sparse or gradient.is_complex():
                return False
        return True

    def _prepare(self, slot: Slot, flight: InFlight) -> Tensor | None:
        """Returns the dense tensor to reduce, unless the gradient takes the sparse path."""
        parameter, settings = slot.parameter, self._settings
        gradient = raw_grad(parameter)
        if slot.sparse_dim and not settings.sparse_as_dense:
            sparse = _as_sparse(gradient, parameter, slot.sparse_dim)
            finish = start_sparse_allreduce(sparse, slot.name, settings.op, settings.process_set)
            flight.finishers.append(lambda: set_raw_grad(parameter, finish()))
            return None
        if gradient is None:
            gradient = torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
        elif gradient.is_sparse:
            slot.local_sparse_dim = gradient.sparse_dim()
            gradient = gradient.to_dense()
        gradient = resolved(gradient)
        set_raw_grad(parameter, gradient)
        sent, context = settings.compression.compress(gradient)

        def decompress() -> None:
            # A copy keeps the gradient's strides, on which fused optimizers rely.
            gradient.copy_(settings.compression.decompress(sent, context))

        if settings.compression is not Compression.none:
            flight.finishers.append(decompress)
        return sent


def _as_sparse(gradient: Tensor | None, parameter: Tensor, sparse_dim: int) -> Tensor:
    if gradient is not None:
        return gradient if gradient.is_sparse else gradient.to_sparse(sparse_dim)
    indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[sparse_dim:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def split_by_device(slots: Iterable[Slot]) -> list[list[Slot]]:
    by_device: dict[torch.device, list[Slot]] = {}
    for slot in slots:
        by_device.setdefault(slot.parameter.device, []).append(slot)
    return list(by_device.values())


def pack(slots: Iterable[Slot]) -> Iterator[list[Slot]]:
    """Cuts the parameters into runs. A frozen one ends a run, lest it hold the others back."""

    def kind(slot: Slot) -> tuple[torch.device, torch.dtype, bool]:
        return slot.parameter.device, slot.parameter.dtype, slot.parameter.requires_grad

    for _, alike in itertools.groupby(slots, kind):
        run: list[Slot] = []
        total = 0
        for slot in alike:
            size = slot.parameter.numel() * slot.parameter.element_size()
            if run and (total + size > _BUCKET_BYTES or len(run) == _BUCKET_TENSORS):
                yield run
                run, total = [], 0
            run.append(slot)
            total += size
        yield run
