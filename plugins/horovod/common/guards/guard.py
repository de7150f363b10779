"""Follows the steps of one optimizer, and has the ranks compare notes every so many of them."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from horovod.common.agreement import fingerprint
from horovod.common.array_kinds import Survey
from horovod.common.exceptions import HorovodInternalError
from horovod.common.guards import replicas
from horovod.common.guards.findings import Mode, findings, mode
from horovod.common.guards.origins import Origins, Sighting
from horovod.common.guards.pace import Pace
from horovod.common.guards.parameters import Parameters, Subject
from horovod.common.guards.report import Report, Row
from horovod.common.launchers import host_name
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import env_flag, runtime

# Keras and TensorFlow programs broadcast their weights only after their first step.
FIRST_CHECK = 3
PERIOD = 19  # A prime, so that optimizers which share a guard take turns at the checks.
# Each check covers the next part of the parameters. With a GPU's lag, that is within 200 steps.
TURNS = 9
_LEAST_TURN_ELEMENTS = 1 << 16

# The search for NaNs reads the start of each gradient, as much as this share of the time allows.
_SCAN_SHARE = 0.001
_LEAST_SCAN_BYTES = 4 << 10
_FIRST_SCAN_BYTES = 1 << 20
_ALL_BYTES = 1 << 60


def _deal_turns(sizes: Sequence[int]) -> list[list[int]]:
    total = max(sum(sizes), 1)
    count = min(-(-total // _LEAST_TURN_ELEMENTS), TURNS)
    starts = list(itertools.accumulate(sizes, initial=0))
    runs = itertools.groupby(
        range(len(sizes)), lambda it: min(starts[it] * count // total, count - 1)
    )
    return [list(run) for _, run in runs]


class _Check(NamedTuple):
    """One whose surveys a GPU may still be making."""

    places: list[int]
    surveys: Callable[[], list[Survey | None]]
    due: int  # The step at which it is sent.


class Guard:
    """Its calls come from one thread at a time: between a step's reduction and its update."""

    def __init__(self, name: str, process_set: ProcessSet, subject: Subject) -> None:
        self._name, self.process_set, self._subject = name, process_set, subject
        self.turns = _deal_turns(subject.sizes)
        self._host = fingerprint(host_name())
        self.origins = Origins(subject)
        self._joins = -1

    def _begin(self, joins: int) -> None:
        """Ranks that join() take different numbers of steps, so each join starts the count anew."""
        self._joins, self._step = joins, 0
        self._check: _Check | None = None
        self._sent: tuple[Report, list[int]] | None = None
        self._pace = Pace(self._name)

    @property
    def turn(self) -> int:
        """A count that starts anew goes on with other parameters."""
        return (self._step // PERIOD + self._joins + runtime.topology.generation) % len(self.turns)

    def step(self, parameters: Parameters) -> None:
        if self.count():
            self.inspect(parameters)

    def count(self) -> bool:
        """The part of step() that needs no parameters. Returns whether inspect() must follow."""
        joins, self._waited = guards.poll()
        if joins != self._joins:
            self._begin(joins)
        self._step += 1
        if self._sent:
            (report, places), self._sent = self._sent, None
            # The program's own next collective will report a failure, if there is a next.
            with contextlib.suppress(HorovodInternalError):
                report.wait()
                self._judge(report, places)
        return (
            self._step % PERIOD == FIRST_CHECK or self._check is not None or self.origins.is_alert
        )

    def inspect(self, parameters: Parameters) -> None:
        try:
            if self.origins.is_alert:
                self.origins.follow(parameters, self._step)
        finally:  # That may raise on one rank alone, and the others wait for its message.
            self._check_if_due(parameters)

    def _check_if_due(self, parameters: Parameters) -> None:
        if self._step % PERIOD == FIRST_CHECK:
            places = self.turns[self.turn]
            self._check = _Check(places, parameters.survey(places), self._step + parameters.lag)
            self.origins.collect(parameters, self._step)
            guards.adapt_scan()
        if self._check and self._step >= self._check.due:
            (places, surveys, _), self._check = self._check, None
            with contextlib.suppress(HorovodInternalError):
                self._send(places, surveys())

    def _send(self, places: list[int], surveys: list[Survey | None]) -> None:
        replica = 1 + fingerprint([it and it.checksum for it in surveys])
        row = Row(replica, self._host, *self._pace.measure(self._waited), *self.origins.for_row())
        self._sent = Report(self._name, self.process_set, surveys, row), places

    def _judge(self, report: Report, places: list[int]) -> None:
        names = self._subject.names
        differing = [names[places[it]] for it in report.differing()]
        findings.mended -= {names[place] for place in places}.difference(differing)
        if differing:
            replicas.judge(report, differing)
        else:
            self.origins.judge(report, [places[it] for it in report.non_finite()])
        self._pace.judge(report)


class Guards:
    """The guards of this session, by process set and by what they watch."""

    def __init__(self) -> None:
        self._guards: dict[tuple[tuple[int, ...], object], Guard] = {}
        self._is_wanted = False
        self.are_on = False

    def prepare(self) -> bool:
        """Call it when an optimizer is made. Returns whether guards are on."""
        if not self._is_wanted:
            self._is_wanted = mode() is not Mode.OFF
            if runtime.started:
                self.begin_session()
        return self._is_wanted

    def begin_session(self) -> None:
        self._guards.clear()
        self.are_on = self._is_wanted and not runtime.in_child
        if self.are_on:
            self._scans_all = env_flag("HVD_SCAN_GRADIENTS")
            self._scan_bytes = _ALL_BYTES if self._scans_all else _FIRST_SCAN_BYTES
            self._scanned, self._scan_mark = 0.0, (time.monotonic(), 0.0)
            runtime.session.scan_inputs(self._scan_bytes)

    def find(self, process_set: ProcessSet, tag: object, describe: Callable[[], Subject]) -> Guard:
        """`tag` must be the same on all ranks, and differ between optimizers."""
        # Not by the set's id, which another set may have had before.
        key = (() if process_set is global_process_set else tuple(process_set.ranks)), tag
        if (guard := self._guards.get(key)) is None:
            guard = self._guards[key] = Guard(f"hvd.guard.{tag}", process_set, describe())
            findings.doubters.append(guard.origins)
        guard.process_set = process_set
        return guard

    def poll(self) -> tuple[int, float]:
        """Passes libhvd's sightings on. Returns the number of joins, and the seconds waited."""
        joins, waited, self._scanned, sightings = runtime.session.vitals()
        for guard in list(self._guards.values()) if sightings else ():
            guard.origins.note(itertools.starmap(Sighting, sightings))
        return joins, waited

    def adapt_scan(self) -> None:
        (then, scanned), now = self._scan_mark, time.monotonic()
        self._scan_mark = now, self._scanned
        if not self._scans_all and self._scanned > scanned:
            factor = min(_SCAN_SHARE * (now - then) / (self._scanned - scanned), 4)
            self._scan_bytes = int(min(max(self._scan_bytes * factor, _LEAST_SCAN_BYTES), 1 << 30))
            runtime.session.scan_inputs(self._scan_bytes)


guards = Guards()
runtime.after_start.append(guards.begin_session)
