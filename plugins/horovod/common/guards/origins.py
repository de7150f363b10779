"""Finds the rank and the tensor at which NaNs or infinities began.

A rank is an origin if its own gradient was not finite while all parameters still were, and that
gradient's parameter is no longer finite after the step. So a step that is skipped names nobody.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from horovod.common.guards.findings import findings, own_name
from horovod.common.guards.parameters import Parameters, Subject
from horovod.common.guards.report import Report
from horovod.common.runtime import runtime


class Sighting(NamedTuple):
    """See hvd_sighting."""

    address: int
    elements: int


def _is_spoiled(parameters: Parameters, place: int) -> bool:
    (survey,) = parameters.survey([place])()
    return survey is not None and not survey.is_finite


class Origins:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._sizes = subject, set(subject.sizes)
        self._sightings: set[Sighting] = set()
        self._suspects: list[int] = []  # The last step's gradients that were not finite.
        self._spoiled: int | None = None  # A parameter that is known not to be finite.
        self._named_itself = self._is_known = False
        # These are for a GPU, whose samples come many steps late.
        self._parameters: Parameters | None = None
        self._samples: tuple[Callable[[], list[list[int]]], int] = list, 0
        self._onset: tuple[int, int] | None = None  # The step and the place.

    @property
    def is_alert(self) -> bool:
        return bool(self._sightings or self._suspects)

    def has_doubts(self) -> bool:
        return self.is_alert or bool(self._parameters and self._parameters.last_sample_is_bad())

    def note(self, sightings: Iterable[Sighting]) -> None:
        self._sightings.update(it for it in sightings if it.elements in self._sizes)

    def follow(self, parameters: Parameters) -> None:
        """Call it before an update."""
        sightings, self._sightings = self._sightings, set()
        self.confirm(parameters)
        if not sightings:
            return
        places: Sequence[int] = range(len(self._subject.sizes))
        for place in ([] if self._spoiled is None else [self._spoiled]) + [*places]:
            if _is_spoiled(parameters, place):
                self._spoiled = place
                return findings.note_nan()
        self._spoiled, self._named_itself, self._is_known = None, False, False
        addresses, sizes = map(set, zip(*sightings, strict=True))
        alike = [place for place in places if self._subject.sizes[place] in sizes]
        self._suspects = [
            it for it in alike if parameters.gradient_address(it) in addresses
        ] or alike

    def confirm(self, parameters: Parameters) -> None:
        """Call it after an update, at the latest before the next."""
        suspects, self._suspects = self._suspects, []
        if spoiled := [place for place in suspects if _is_spoiled(parameters, place)]:
            self._name_itself(self._subject.deepest(spoiled), len(spoiled) - 1)

    def take_as_confirmed(self) -> None:
        if suspects := self._suspects:
            self._suspects = []
            self._name_itself(self._subject.deepest(suspects))

    def _name_itself(self, place: int, others: int = 0) -> None:
        text = (
            f"NaNs or infinities began on {own_name()}, in its gradient of "
            f"{self._subject.names[place]}{f' and {others} more' if others else ''}, and have "
            "reached the parameters"
        )
        self._named_itself = self._is_known = True
        findings.non_finite += 1
        findings.note_nan()
        findings.publish(text)
        findings.refuse_if_asked(text)
        findings.warn(text)

    def collect(self, parameters: Parameters, step: int) -> None:
        self._samples = parameters.take_samples(), step

    def watch_samples(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def for_row(self) -> tuple[bool, int]:
        (take, last_step), self._samples = self._samples, (list, 0)
        samples = take()
        for step, places in enumerate(samples, last_step + 1 - len(samples)):
            if not places:
                self._onset = None
            elif not self._onset:
                self._onset = max(step, 1), self._subject.deepest(places)
        return self._named_itself, self._onset[0] if self._onset else 0

    def judge(self, report: Report, name: str) -> None:
        """A check has found that this parameter is not finite."""
        findings.note_nan()
        was_known, self._is_known = self._is_known, True
        if was_known or report.rows.named_origin.any():
            return
        onsets = report.rows.onset[report.rows.onset > 0]
        if len(onsets):
            if self._onset and self._onset[0] == onsets.min():
                self._name_itself(self._onset[1])
            return
        text = f"{name} is not finite. No rank has seen that begin in its own gradients"
        findings.refuse_if_asked(text)
        if runtime.topology.rank == report.ranks[0] and findings.is_news(("not finite", name)):
            findings.publish(text)
            findings.warn(text + "; HVD_SCAN_GRADIENTS=1 makes them read every element")
