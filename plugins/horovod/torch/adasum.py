"""Adasum training: each rank steps alone, and the ranks then combine their steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod.common.constants import ALLREDUCE, Adasum, Max
from horovod.common.runtime import runtime
from horovod.torch import grad_guard
from horovod.torch.buckets import Settings, Slot
from horovod.torch.grad_guard import Reader, raw_grad
from horovod.torch.reductions import allreduce_


class DeltaCombiner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._slots: list[Slot] = []

    def add(self, slots: Sequence[Slot]) -> None:
        self._slots += slots
        self.begin_step()

    def begin_step(self) -> None:
        grad_guard.watch(self, {type(slot.parameter) for slot in self._slots})

    def detach(self) -> None:
        grad_guard.unwatch(self)

    def before_access(self, parameter: Tensor, reader: Reader) -> None:
        """Makes GradScaler skip a step on all ranks if it would on one."""
        if reader is not Reader.SCALER or all(s.parameter is not parameter for s in self._slots):
            return
        self.detach()
        gradients = [raw_grad(slot.parameter) for slot in self._slots]
        values = [g._values() if g.is_sparse else g for g in gradients if g is not None]
        overflow = torch.zeros((), dtype=torch.bool, device=parameter.device)
        for each in values:
            overflow |= ~each.isfinite().all().to(overflow.device)
        name = f"{self._slots[0].name}.overflow"
        allreduce_(overflow, name=name, op=Max, process_set=self._settings.process_set)
        for each in values[:1]:
            each.masked_fill_(overflow.to(each.device), math.inf)

    def step(self, local_step: Callable[[], Any]) -> Any:
        self.detach()
        slots = [slot for slot in self._slots if slot.is_trained()]
        weights = [slot.parameter.detach() for slot in slots]
        starts = [weight.clone() for weight in weights]
        loss = local_step()
        compression, set_id = self._settings.compression, self._settings.process_set.process_set_id
        deltas = [compression.compress(w - start) for w, start in zip(weights, starts, strict=True)]
        # A failed combination then leaves the replicas as they were.
        for weight, start in zip(weights, starts, strict=True):
            weight.copy_(start)
        session = runtime.session
        session.wait_all(
            [
                session.submit(ALLREDUCE, delta, delta, slot.name, set_id, Adasum)
                for slot, (delta, _) in zip(slots, deltas, strict=True)
            ]
        )
        for weight, (delta, context) in zip(weights, deltas, strict=True):
            weight.add_(compression.decompress(delta, context))
        self.begin_step()
        return loss
