"""Adasum training: each rank steps alone, and the ranks then combine their steps."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from horovod.common.constants import ALLREDUCE, Adasum, Max
from horovod.common.runtime import runtime
from horovod.torch import grad_guard
from horovod.torch.buckets import Settings, Slot, tag_of
from horovod.torch.compiler import never_compiled
from horovod.torch.grad_guard import Reader, add_hook, raw_grad
from horovod.torch.guard import Watch, watch_of
from horovod.torch.reductions import allreduce_
from horovod.torch.roster import Roster


class DeltaCombiner:
    """Combines the changes of the weights. It watches `.grad` only for the sake of GradScaler."""

    def __init__(self, roster: Roster, settings: Settings, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step  # Has no effect: nothing is sent before step().
        self._roster = roster
        self._settings = settings
        self._slots: list[Slot] = []
        self._tag = ""
        self._hooks: list[RemovableHandle] = []
        self._is_watching = False
        self._watch: Watch | None = None

    @never_compiled
    def follow_roster(self) -> None:
        if not self._roster.has_changed():
            return
        self.detach()
        names = self._roster.trainable()
        self._slots = [Slot(parameter, name) for parameter, name in names.items()]
        self._tag = tag_of(sorted(slot.name for slot in self._slots))
        self._watch = watch_of(names, self._tag, self._settings.process_set)
        # After a step that GradScaler skipped, the next pass may be the only sign of a new step.
        register = Tensor.register_post_accumulate_grad_hook
        self._hooks = [add_hook(s.parameter, register, lambda _: self.watch()) for s in self._slots]
        self.watch()

    def set_passes_per_step(self, passes: int) -> None:
        self.passes_per_step = passes

    def watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            grad_guard.watch(self, {type(slot.parameter) for slot in self._slots})

    def unwatch(self) -> None:
        self._is_watching = False
        grad_guard.unwatch(self)

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.unwatch()

    def before_access(self, parameter: Tensor, reader: Reader) -> None:
        """Makes GradScaler skip a step on all ranks if it would on one."""
        if reader is not Reader.SCALER or all(s.parameter is not parameter for s in self._slots):
            return
        self.follow_roster()
        self.unwatch()
        gradients = [raw_grad(slot.parameter) for slot in self._slots]
        values = [g._values() if g.is_sparse else g for g in gradients if g is not None]
        overflow = torch.zeros((), dtype=torch.bool, device=parameter.device)
        for each in values:
            overflow |= ~each.isfinite().all().to(overflow.device)
        name = "optimizer_overflow" + self._tag
        allreduce_(overflow, name=name, op=Max, process_set=self._settings.process_set)
        # One infinite gradient is enough. GradScaler is about to overwrite that memory anyway.
        for each in [each for each in values if each.numel()][:1]:
            each.masked_fill_(overflow.to(each.device), math.inf)

    def step(self, local_step: Callable[[], Any]) -> Any:
        self.unwatch()
        slots = [slot for slot in self._slots if slot.is_trained()]
        weights = [slot.parameter.detach() for slot in slots]
        starts = [weight.clone() for weight in weights]
        loss = local_step()
        compression, set_id = self._settings.compression, self._settings.process_set.process_set_id
        deltas = [compression.compress(w - start) for w, start in zip(weights, starts, strict=True)]
        # Undoing the local step first leaves the replicas alike if the combination fails.
        for weight, start in zip(weights, starts, strict=True):
            weight.copy_(start)
        session = runtime.session
        session.wait_all(
            [
                session.submit(ALLREDUCE, delta, delta, slot.name + self._tag, set_id, Adasum)
                for slot, (delta, _) in zip(slots, deltas, strict=True)
            ]
        )
        # Adding in place would count a change twice where two parameters share their memory.
        for weight, start, (delta, context) in zip(weights, starts, deltas, strict=True):
            torch.add(start, compression.decompress(delta, context), out=weight)
        if self._watch:
            self._watch.before_update()
        self.watch()
        return loss
