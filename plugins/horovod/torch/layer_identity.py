"""Makes sure that the ranks sum the statistics of the same SyncBatchNorm layer.

A layer has no name of its own. What identifies it is its path in the model that calls it, and its
serial number among the layers that the process has made. Either may differ between ranks for a
harmless reason, such as a wrapper or a second model on rank 0. So each sum comes with a comparison
of tags, which are hashes of both. If the tags differ, the ranks exchange the details, and either
raise or adopt one tag.
"""

import dataclasses
import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from horovod.common._native import Op
from horovod.common.agreement import Comparison, fingerprint
from horovod.common.constants import ALLREDUCE, GLOBAL_SET_ID, Sum
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.objects import allgather_object
from horovod.common.runtime import runtime

_ADVICE = "All ranks must run the same SyncBatchNorm layers, forward and backward, in one order."


@dataclasses.dataclass
class Identity:
    serial: int
    tag: int | None = None  # This field and the next two are set by the first forward pass.
    path: str = ""  # Empty if no module calls the layer.
    model_serial: int = 0  # The lowest serial in that model.
    confirmed: bool = False  # Whether all ranks of this session have agreed on the tag.
    forwards: int = 0


class _Report(NamedTuple):
    """What one rank is doing."""

    identity: Identity
    layers_made: int
    channels: int
    backward_of: int  # The number of the forward pass, or 0 during a forward pass.

    def describe(self) -> str:
        name = repr(self.identity.path) if self.identity.path else "a layer"
        step = f"backward for pass {self.backward_of}" if self.backward_of else "forward"
        return f"{step} of {name} (made as number {self.identity.serial + 1})"


class Layers:
    """The identities of this process's layers."""

    def __init__(self) -> None:
        self._identities: weakref.WeakKeyDictionary[Module, Identity] = weakref.WeakKeyDictionary()
        self.made = 0

    def add(self, layer: Module) -> None:
        self._identities[layer] = Identity(self.made)
        self.made += 1

    def identify(self, layer: Module) -> Identity:
        """Call this from the layer's forward pass, since it looks for the model on the stack."""
        if layer not in self._identities:
            self.add(layer)
        identity = self._identities[layer]
        if identity.tag is None:
            model, identity.path = _find_model(layer)
            members = filter(None, map(self._identities.get, model.modules()))
            identity.model_serial = min(member.serial for member in members)
            identity.tag = fingerprint(identity.serial, identity.path)
        return identity

    def forget_session(self) -> None:
        for identity in self._identities.values():
            identity.confirmed = False


layers = Layers()
runtime.after_stop.append(layers.forget_session)


def _find_model(layer: Module) -> tuple[Module, str]:
    """The outermost running module that contains the layer, and the layer's path in it."""
    running = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name in ("_call_impl", "forward"):
            running.append(frame.f_locals.get("self"))
        frame = frame.f_back
    for model in reversed(running):
        if isinstance(model, Module):
            for path, member in model.named_modules():
                if member is layer:
                    return model, path
    return layer, ""


def _equal(values: Sequence[object]) -> bool:
    return len(set(values)) <= 1


def _are_one_layer(reports: Sequence[_Report]) -> bool:
    identities = [report.identity for report in reports]
    if not _equal([identity.tag for identity in identities if identity.confirmed]):
        return False
    same_count = _equal([report.layers_made for report in reports])
    same_serial = _equal([identity.serial for identity in identities])
    if same_count and same_serial:
        return True
    # A wrapper, such as torch.compile's, only adds to the front of a path.
    paths = [f".{identity.path}" for identity in identities if identity.path]
    if not all(max(paths, key=len).endswith(path) for path in paths):
        return False
    if same_serial or _equal([identity.model_serial for identity in identities]):
        return True
    if same_count:
        return False
    # Some rank has made further layers, which shift its serials.
    from_last = [report.layers_made - report.identity.serial for report in reports]
    return len(paths) == len(reports) or _equal(from_last)


def _start_sum(sums: Tensor) -> Op:
    # A name that always has the same shape takes the faster path.
    name = f"sync_batch_norm.{len(sums) // 2}"
    return runtime.session.submit(ALLREDUCE, sums, sums, name, GLOBAL_SET_ID, Sum)


def _settle_disagreement(mine: _Report, summing: Op, like: Tensor) -> None:
    reports: list[_Report] = allgather_object(mine, "sync_batch_norm.layers")
    # Sums with other numbers of channels have other names, and would stay in flight for ever.
    others = {report.channels for report in reports} - {mine.channels}
    runtime.session.wait_all([summing, *(_start_sum(like.new_zeros(2 * n + 1)) for n in others)])
    in_step = _equal([(report.channels, report.backward_of) for report in reports])
    if not (in_step and _are_one_layer(reports)):
        steps = [report.describe() for report in reports]
        other = next((rank for rank, step in enumerate(steps) if step != steps[0]), 1)
        raise HorovodMismatchError(
            f"SyncBatchNorm: rank 0 runs {steps[0]}, but rank {other} {steps[other]}. {_ADVICE}"
        )
    mine.identity.tag = reports[0].identity.tag


def sum_over_ranks(identity: Identity, sums: Tensor, backward_of: int = 0) -> None:
    """Sums, in place, a float64 vector of two numbers for each channel and one more.

    A forward pass leaves its number, which is the same on all ranks, in `identity.forwards`.
    """
    assert identity.tag is not None and sums.dtype == torch.float64
    channels = len(sums) // 2
    # Both collectives are in flight together, so the comparison costs no round trip.
    numbers = identity.tag, channels, backward_of, identity.forwards
    comparison, summing = Comparison("sync_batch_norm.layer", numbers), _start_sum(sums)
    *must_be_equal, (_, forwards) = comparison.ranges()
    if any(lowest != highest for lowest, highest in must_be_equal):
        _settle_disagreement(_Report(identity, layers.made, channels, backward_of), summing, sums)
    summing.wait()
    identity.confirmed = True
    identity.forwards = forwards + (not backward_of)
