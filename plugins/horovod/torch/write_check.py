"""Finds writes that would leave the ranks with different gradients.

A write to a reduced gradient is right only if every rank makes it. Python can't see all writes,
such as those through `.grad.data`, so a rank whose program has had the reduced gradients compares
their fingerprints: with the other such ranks, and with its own from before the program had them.
"""

from typing import NoReturn

from torch import Tensor

from horovod.torch import fingerprints
from horovod.torch.buckets import Layout
from horovod.torch.grad_guard import hidden, raw_grad
from horovod.torch.notes import Flag, Notes

_HIDDEN = 1e-100  # Unlike any norm.


def _gradient_or_mark(parameter: Tensor) -> Tensor | float | None:
    """The ranks have different rows of a hidden gradient, but must all write to it alike."""
    found = hidden.get(id(parameter))
    return _HIDDEN * found.mark if found else raw_grad(parameter)


class WriteCheck:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.touched = False  # The program has had the reduced gradients in this step.
        self._before: list[float] | None = None
        self._changed_field: int | None = None
        self._is_unmeasured = False

    @property
    def is_unchanged(self) -> bool:
        """Whether the program is known to have left the reduced gradients as they were."""
        return self._changed_field is None and not self._is_unmeasured

    def remember(self) -> None:
        """Call it before the program gets the reduced gradients."""
        self.touched = True
        if self._before is None:
            self._before = self._measure()

    def hand_over_unmeasured(self) -> None:
        """Saves a pass over the gradients where all ranks are about to change them."""
        self.touched = self._is_unmeasured = True

    def note_changes(self) -> None:
        """Call it before a round changes the gradients."""
        if self._before is not None:
            self.fingerprint()

    def fingerprint(self) -> list[float]:
        before, self._before, now = self._before, None, self._measure()
        if before is not None and self._changed_field is None:
            self._changed_field = fingerprints.first_change(before, now)
        return now

    def require_agreement(self, notes: Notes) -> None:
        """Takes the notes of a round in which no rank came from a pass."""
        if (reduced := notes.fingerprints()) is None:
            return
        tolerance = fingerprints.tolerance_between_hosts({p.dtype for p in self._layout.parameters})
        if (field := fingerprints.first_disagreement(reduced, tolerance)) is not None:
            self._refuse(field, "The ranks changed {} in different ways after its reduction")
        if notes.any_rank(Flag.UNCHANGED):
            self.require_unchanged()

    def require_unchanged(self) -> None:
        self.note_changes()
        if self._changed_field is not None:
            cause = "This rank changed {} after its reduction, but another rank did not"
            self._refuse(self._changed_field, cause)

    def _measure(self) -> list[float]:
        buckets, read = self._layout.buckets, _gradient_or_mark if hidden else raw_grad
        return fingerprints.fingerprint([list(map(read, b.parameters)) for b in buckets])

    def _refuse(self, field: int, cause: str) -> NoReturn:
        subjects = []
        for bucket in self._layout.buckets:
            subjects += [f"the gradient of {slot.name}" for slot in bucket.slots]
            subjects += [f"a gradient of {bucket.name}"] * fingerprints.SIGN_FIELDS
        raise AssertionError(
            f"{cause.format(subjects[field])}, so the replicas would differ. Make a change that is "
            "meant for one rank's gradient before the last backward pass, or in a tensor hook. For "
            "a change that is meant for all, call optimizer.synchronize() first on every rank, and "
            "then step() inside `with optimizer.skip_synchronize():`."
        )
