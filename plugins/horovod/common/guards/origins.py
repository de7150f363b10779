"""Finds the rank and the tensor at which NaNs or infinities began.

A rank is an origin if its own gradient was not finite while all parameters still were, and that
gradient's parameter is no longer finite after the step. So a step that is skipped names nobody.

Where a rank can't tell that by itself, the next check names the rank whose trouble began first.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from horovod.common.array_kinds import Survey
from horovod.common.guards.findings import findings, own_name
from horovod.common.guards.parameters import Parameters, Subject
from horovod.common.guards.report import Report
from horovod.common.runtime import runtime


class Sighting(NamedTuple):
    """See hvd_sighting."""

    address: int
    elements: int


class _Onset(NamedTuple):
    step: int
    what: str  # Such as "gradient of fc.bias".


class Origins:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._sizes = subject, set(subject.sizes)
        self._first_surveys: Callable[[], list[Survey | None]] | None = None
        self._sightings: set[Sighting] = set()
        self._suspects: list[int] = []  # The last step's gradients that were not finite.
        self._spoiled: int | None = None  # A parameter that is known not to be finite.
        self._named_itself = self._is_known = False
        self._onset: _Onset | None = None
        # These are for a GPU, whose samples come many steps late.
        self._sampled: Callable[[], Parameters | None] = lambda: None
        self._samples: tuple[Callable[[], list[list[int]]], int] = list, 0

    @property
    def is_alert(self) -> bool:
        return bool(self._sightings or self._suspects) or self._first_surveys is None

    def has_doubts(self) -> bool:
        sampled = self._sampled()
        return bool(self._suspects or (sampled and sampled.last_sample_is_bad()))

    def note(self, sightings: Iterable[Sighting]) -> None:
        self._sightings.update(it for it in sightings if it.elements in self._sizes)

    def _was_finite(self, place: int) -> bool:
        """A parameter may hold infinities on purpose, as a mask."""
        survey = self._first_surveys()[place] if self._first_surveys else None
        return survey is None or survey.is_finite

    def _is_spoiled(self, parameters: Parameters, place: int) -> bool:
        (survey,) = parameters.survey([place])()
        return survey is not None and not survey.is_finite and self._was_finite(place)

    def follow(self, parameters: Parameters, step: int) -> None:
        """Call it before an update."""
        places = range(len(self._subject.sizes))
        self._first_surveys = self._first_surveys or functools.cache(parameters.survey(places))
        sightings, self._sightings = self._sightings, set()
        self.confirm(parameters)
        if not sightings:
            return
        for place in ([] if self._spoiled is None else [self._spoiled]) + [*places]:
            if self._is_spoiled(parameters, place):
                self._spoiled = place
                self._onset = self._onset or _Onset(
                    step, f"replica of {self._subject.names[place]}"
                )
                return findings.note_nan()
        self._spoiled, self._onset, self._named_itself, self._is_known = None, None, False, False
        addresses, sizes = map(set, zip(*sightings, strict=True))
        alike = [place for place in places if self._subject.sizes[place] in sizes]
        self._suspects = [
            it for it in alike if parameters.gradient_address(it) in addresses
        ] or alike

    def confirm(self, parameters: Parameters) -> None:
        """Call it after an update, at the latest before the next."""
        self._suspects = [it for it in self._suspects if self._is_spoiled(parameters, it)]
        self.take_as_confirmed()

    def take_as_confirmed(self) -> None:
        if suspects := self._suspects:
            self._suspects = []
            others = f" and {len(suspects) - 1} more" if len(suspects) > 1 else ""
            self._name_itself(self._gradient_among(suspects) + others)

    def _gradient_among(self, places: list[int]) -> str:
        return f"gradient of {self._subject.names[self._subject.deepest(places)]}"

    def _name_itself(self, what: str) -> None:
        text = f"NaNs or infinities began on {own_name()}, in its {what}, and have spread"
        self._named_itself = self._is_known = True
        findings.non_finite += 1
        findings.note_nan()
        findings.publish(text)
        findings.refuse_if_asked(text)
        findings.warn(text)

    def collect(self, parameters: Parameters, step: int) -> None:
        self._samples = parameters.take_samples(), step

    def watch_samples(self, parameters: Parameters) -> None:
        self._sampled = weakref.ref(parameters)  # The program may drop its model.

    def for_row(self) -> tuple[bool, int]:
        (take, last_step), self._samples = self._samples, (list, 0)
        samples = take()
        for step, places in enumerate(samples, last_step + 1 - len(samples)):
            if not places:
                self._onset = None
            elif not self._onset:
                self._onset = _Onset(max(step, 1), self._gradient_among(places))
        return self._named_itself, self._onset.step if self._onset else 0

    def judge(self, report: Report, non_finite: list[int]) -> None:
        """A check has found that the parameters at these places are not finite."""
        if not (spoiled := [place for place in non_finite if self._was_finite(place)]):
            return
        findings.note_nan()
        was_known, self._is_known = self._is_known, True
        if was_known or report.rows.named_origin.any():
            return
        onsets = report.rows.onset
        first = onsets[onsets > 0].min(initial=onsets.max())
        if first and (onsets != first).any():
            if self._onset and self._onset.step == first:
                self._name_itself(self._onset.what)
            return
        name = self._subject.names[spoiled[0]]
        text = f"{name} is not finite, and no rank was seen to have such gradients first"
        findings.refuse_if_asked(text)
        if runtime.topology.rank == report.ranks[0] and findings.is_news(("not finite", name)):
            findings.publish(text)
            findings.warn(text + "; HVD_SCAN_GRADIENTS=1 has the guards read every element")
