"""Which gradients travel together, and under which names."""

import dataclasses
import hashlib
import itertools
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from horovod.common.constants import MAX_GROUP_TENSORS
from horovod.common.process_sets import ProcessSet
from horovod.common.util import split_list
from horovod.torch import channels_last
from horovod.torch.grad_guard import raw_grad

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
    groups: int | Sequence[Sequence[Tensor]] | None


@dataclasses.dataclass(slots=True, eq=False)
class Slot:
    """A parameter, and what the optimizer keeps about its gradient."""

    parameter: Tensor
    name: str
    bucket: "Bucket | None" = None  # None once the parameter has left the optimizer.
    # The passes that have added to the gradient since this rank last waited for a reduction.
    passes: int = 0
    # Nonzero once all ranks know that the gradient is sparse. Until then it travels as a dense
    # one, since that is what a rank without a gradient would send.
    sparse_dim: int = 0

    def is_trained(self) -> bool:
        return self.parameter.requires_grad or raw_grad(self.parameter) is not None


class Bucket:
    """Gradients in one allreduce. A rank sends zeros for those that it lacks."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.parameters = [slot.parameter for slot in slots]
        self.name = slots[0].name if len(slots) == 1 else f"{slots[0].name}..{slots[-1].name}"
        self.is_complex = any(parameter.is_complex() for parameter in self.parameters)
        self.on_gpu = self.parameters[0].is_cuda
        self.missing = 0  # The gradients that have yet to complete their passes in this round.
        self._device = self.parameters[0].get_device()
        # The CUDA streams on which gradients were accumulated, by their handles.
        self._streams: dict[int, torch.cuda.Stream] = {}

    def note_stream(self) -> None:
        """Autograd accumulates each gradient on the stream of its part of forward."""
        handle = torch._C._cuda_getCurrentRawStream(self._device)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self._device)

    def await_streams(self) -> None:
        """Orders the current stream, the only one that a collective waits for, after the others."""
        if self._streams:
            self._streams.pop(torch._C._cuda_getCurrentRawStream(self._device), None)
        while self._streams:
            _, other = self._streams.popitem()
            torch.cuda.current_stream(self._device).wait_stream(other)


class Layout:
    """An optimizer's buckets.

    They depend only on the parameters' names, sizes, dtypes and devices, and not on when a
    parameter was added or whether it is frozen. So a rank that joins an elastic job late lays out
    the same buckets as the ranks that have been training.
    """

    alive: ClassVar["weakref.WeakSet[Layout]"] = weakref.WeakSet()

    def __init__(self, slots: Iterable[Slot], groups: Any) -> None:
        ordered = _in_natural_order(slots)
        runs = _pack(ordered) if groups is None else _group(ordered, groups)
        self.buckets = [Bucket(run) for run in runs]
        for bucket in self.buckets:
            for slot in bucket.slots:
                slot.bucket = bucket
        self.slots = [slot for bucket in self.buckets for slot in bucket.slots]
        self.parameters = [slot.parameter for slot in self.slots]
        self.is_on_one_device = len({parameter.device for parameter in self.parameters}) == 1
        self.has_channels_last = any(map(channels_last.is_wanted_for, self.parameters))
        # The shapes tell apart two models with the same names, such as a GAN's two Sequentials.
        self.tag = tag_of(
            [[(s.name, *s.parameter.size()) for s in bucket.slots] for bucket in self.buckets]
        )
        self.watch: Any = None  # The Watch of guard.py, if guards are on.
        Layout.alive.add(self)


def tag_of(parameters: Sequence[Any]) -> str:
    """Ends the name of each collective of an optimizer whose parameters have these descriptions.

    Two models often have a layer's name in common, and a bucket's name omits its inner members.
    """
    return "@" + hashlib.sha256(ascii(parameters).encode()).hexdigest()[:8]


def _in_natural_order(slots: Iterable[Slot]) -> list[Slot]:
    """Keeps layer 2 before layer 10, so that neighbours in backward share a bucket."""

    def key(slot: Slot) -> tuple[list[Any], str]:
        parts = re.split("([0-9]+)", slot.name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], slot.name

    return sorted(slots, key=key)


def _pack(slots: list[Slot]) -> Iterator[Sequence[Slot]]:
    """Cuts the parameters into runs of one device and dtype."""
    for _, alike in itertools.groupby(slots, lambda s: (s.parameter.device, s.parameter.dtype)):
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


def _group(slots: list[Slot], groups: Any) -> Iterator[Sequence[Slot]]:
    """Follows the `groups` argument, as far as one collective can hold a group."""
    chosen: list[Sequence[int]]
    if isinstance(groups, int):
        chosen = split_list(range(len(slots)), groups)
    else:
        places = {slot.parameter: place for place, slot in enumerate(slots)}
        chosen = [sorted(places[p] for p in group if p in places) for group in groups]
    alone = set(range(len(slots))).difference(*chosen)
    for group in sorted([*map(list, chosen), *([place] for place in alone)]):
        by_device: dict[torch.device, list[Slot]] = {}
        for place in group:
            by_device.setdefault(slots[place].parameter.device, []).append(slots[place])
        for part in by_device.values():
            yield from split_list(part, -(-len(part) // MAX_GROUP_TENSORS))
