"""Reduces an optimizer's gradients while backward runs."""

import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod.common.constants import ALLREDUCE, Average, Max
from horovod.common.runtime import runtime
from horovod.torch import grad_guard
from horovod.torch.buckets import Bucket, InFlight, Settings, Slot
from horovod.torch.grad_guard import Reader, raw_grad, set_raw_grad

# The reducers whose hooks are in place. No two of them share a parameter.
_attached: "weakref.WeakSet[Reducer]" = weakref.WeakSet()


class Reducer:
    """A step goes from collecting gradients, through reductions in flight, to `reduced`."""

    def __init__(self, settings: Settings, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        self.collecting = False  # Backward has run since the last reduction.
        self.complete = False  # Some gradient has had all of its passes.
        self.reduced = False  # The gradients are as the last reduction left them.
        self._settings = settings
        self._buckets: list[Bucket] = []
        self._slots: list[Slot] = []
        self._parameter_ids: set[int] = set()
        self._classes: set[type] = set()
        self._hooks: list[Any] = []
        self._flight = InFlight()
        self._thread = threading.get_ident()
        self._norms: list[Tensor] | None = None  # Of gradients that must stay as they are.

    def add(self, groups: Iterable[Sequence[Slot]]) -> None:
        for slots in groups:
            self._buckets.append(Bucket(slots, self._settings))
            self._slots += slots
        self._parameter_ids = {id(slot.parameter) for slot in self._slots}
        self._classes = {type(slot.parameter) for slot in self._slots}
        self._attach()

    def detach(self) -> None:
        self._remove_hooks()
        self.forget()
        _attached.discard(self)

    def forget(self) -> None:
        """Drops the step under way."""
        grad_guard.unwatch(self)
        self._flight = InFlight()
        self.collecting = self.complete = self.reduced = False
        self._norms = None
        for bucket in self._buckets:
            bucket.reset()

    def forget_session(self) -> None:
        self.forget()
        for slot in self._slots:
            slot.sparse_dim = 0  # New ranks would not know.

    def set_passes_per_step(self, passes: int) -> None:
        if self.complete:
            raise AssertionError(
                "backward_passes_per_step can't change while reductions are in flight"
            )
        self.passes_per_step = passes

    def stop_watching(self) -> None:
        grad_guard.unwatch(self)

    def begin_step(self) -> None:
        """Watches from here on, for the sake of a rank that will skip backward."""
        self.reduced = False
        self._thread = threading.get_ident()
        grad_guard.watch(self, self._classes)

    def end_step(self) -> None:
        self.reduced = False
        self._thread = threading.get_ident()

    def before_access(self, parameter: Tensor, reader: Reader) -> None:
        if id(parameter) not in self._parameter_ids:
            return
        if reader is Reader.OTHER and threading.get_ident() != self._thread:
            return  # Backward may still be running.
        # If more passes follow after all, averaging twice does no harm, but summing twice would.
        clips = reader is Reader.CLIPPER and self._settings.op == Average
        if self.complete or clips or reader is Reader.SCALER:
            self.reduce()

    def check_unchanged(self) -> None:
        """Raises if this rank has changed gradients that another has applied as they were."""
        before, self._norms = self._norms, None
        if before is None or not self.reduced:
            return
        now = self._measure()
        if len(now) != len(before) or not all(map(torch.equal, now, before)):
            raise AssertionError(
                "This rank changed its gradients after their reduction, but another rank went "
                "straight to step(), so the replicas would differ. On every rank, call "
                "optimizer.synchronize() before you clip or change gradients, and then step() "
                "inside `with optimizer.skip_synchronize():`."
            )

    @torch.no_grad()
    def _measure(self) -> list[Tensor]:
        gradients = [raw_grad(slot.parameter) for slot in self._slots]
        values = [g._values() if g.is_sparse else g for g in gradients if g is not None]
        return [torch.linalg.vector_norm(each).nan_to_num() for each in values]

    def reduce(self, in_step: bool = False) -> None:
        """Reduces all gradients, with zeros for those that are missing, and waits."""
        if not self._slots:
            return
        if self not in _attached:
            self._attach()
        grad_guard.unwatch(self)
        try:
            for bucket in reversed(self._buckets):
                if not bucket.started:
                    bucket.start(self._flight)
            sparse_dims = self._share_notes(in_step)
            runtime.session.wait_all(self._flight.ops)
            some_rank_in_step = sparse_dims.pop()
            with torch.no_grad():
                for finish in self._flight.finishers:
                    finish()
                if sparse_dims.count(0) < len(sparse_dims):
                    self._restore_sparse(sparse_dims)
        finally:
            self.forget()
        self.reduced = True
        if some_rank_in_step and not in_step:
            self._norms = self._measure()

    def _share_notes(self, in_step: bool) -> "array[int]":
        """The ranks' largest sparse_dim for each gradient, and last their largest `in_step`."""
        notes = array("B", [*(slot.local_sparse_dim for slot in self._slots), in_step])
        name, set_id = f"{self._slots[0].name}.notes", self._settings.process_set.process_set_id
        self._flight.ops.append(runtime.session.submit(ALLREDUCE, notes, notes, name, set_id, Max))
        return notes

    def _restore_sparse(self, sparse_dims: Iterable[int]) -> None:
        for slot, sparse_dim in zip(self._slots, sparse_dims, strict=True):
            slot.sparse_dim = sparse_dim or slot.sparse_dim
            gradient = raw_grad(slot.parameter)
            if sparse_dim and gradient is not None and not gradient.is_sparse:
                set_raw_grad(slot.parameter, gradient.to_sparse(sparse_dim))

    def _attach(self) -> None:
        """Takes the parameters over from other optimizers, which would reduce them twice."""
        for other in list(_attached):
            if other is not self and not self._parameter_ids.isdisjoint(other._parameter_ids):
                if other.complete:
                    other.reduce()
                other.detach()
        self._remove_hooks()
        for bucket in self._buckets:
            for slot in bucket.slots:
                parameter, trained = slot.parameter, slot.parameter.requires_grad
                # A frozen parameter gets its hook too, in case it thaws.
                parameter.requires_grad_(True)
                hook = self._make_hook(bucket, slot)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
                parameter.requires_grad_(trained)
        _attached.add(self)

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _make_hook(self, bucket: Bucket, slot: Slot) -> Callable[[Tensor], None]:
        def on_gradient(parameter: Tensor) -> None:
            if not self.collecting:
                self.collecting, self.reduced = True, False
                if parameter.is_cpu:  # A GPU's hooks run on a thread of autograd's.
                    self._thread = threading.get_ident()
                grad_guard.watch(self, self._classes)
            slot.passes += 1
            if slot.passes == self.passes_per_step:
                self.complete = True
                bucket.missing -= 1
                if bucket.missing == 0:
                    bucket.start(self._flight)
            elif slot.passes > self.passes_per_step:
                raise AssertionError(
                    f"The gradient of {slot.name} was computed more than backward_passes_per_step "
                    f"({self.passes_per_step}) times before step(). Increase "
                    "backward_passes_per_step to accumulate gradients locally."
                )

        def on_gpu_gradient(parameter: Tensor) -> None:
            bucket.note_stream(parameter.get_device())
            on_gradient(parameter)

        return on_gpu_gradient if slot.parameter.is_cuda else on_gradient


def _forget_all() -> None:
    for reducer in list(_attached):
        reducer.forget_session()


runtime.after_stop.append(_forget_all)
