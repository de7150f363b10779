"""What this rank's guards have found, and what that means for its log, status and commits."""

import enum
import os
import sys
from typing import Protocol

from horovod.common.exceptions import HorovodGuardError
from horovod.common.launchers import host_name
from horovod.common.runtime import runtime

# While this is 1, the rendezvous does not make this worker rank 0, whose state all others take.
AWAITS_STATE = "HVD_AWAITS_STATE"


class Mode(enum.Enum):
    OFF = "off"
    WARN = "warn"
    ERROR = "error"


def mode() -> Mode:
    value = os.environ.get("HVD_GUARDS", "").strip().lower() or "warn"
    try:
        return Mode(value)
    except ValueError:
        raise ValueError(f"HVD_GUARDS must be warn, error or off, not {value!r}") from None


def own_name() -> str:
    return f"rank {runtime.topology.rank} on host {host_name()}"


class Doubter(Protocol):
    def has_doubts(self) -> bool:
        """Whether a gradient of the last step may not have been finite."""

    def take_as_confirmed(self) -> None: ...


class Findings:
    def __init__(self) -> None:
        self.replica_differences = self.non_finite = 0
        self.straggler_cost = self.link_cost = 0.0
        self._latest = ""
        self._said: set[object] = set()
        self.is_outvoted = False  # This rank is to take the majority's state.
        self.is_doubted = False  # Its replica is not known to be the right one.
        self.mended: set[str] = set()  # Parameters that have not been found equal since a mending.
        self._has_seen_nan = False
        self.doubters: list[Doubter] = []

    def is_news(self, topic: object) -> bool:
        """True once for each topic."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def warn(self, text: str) -> None:
        print(f"hvd: warning: {text}", file=sys.stderr)

    def refuse_if_asked(self, text: str) -> None:
        if mode() is Mode.ERROR:
            raise HorovodGuardError(text)

    def publish(self, text: str | None = None) -> None:
        """Shows the counts and costs in the job's status, with `text` as the latest finding."""
        self._latest = self._latest if text is None else text
        if self._latest and not runtime.in_child:
            counts = self.replica_differences, self.non_finite
            latest = self._latest.replace("\0", "").encode(errors="replace")
            runtime.session.report_findings(*counts, self.straggler_cost, self.link_cost, latest)

    def outvote(self) -> None:
        self.is_outvoted = self.is_doubted = True
        os.environ[AWAITS_STATE] = "1"

    def note_nan(self) -> None:
        self._has_seen_nan = True

    def doubts(self) -> bool:
        """Whether a commit should first make sure that the state is finite."""
        return self._has_seen_nan or any(it.has_doubts() for it in self.doubters)

    def settle_doubts(self, is_spoiled: bool) -> None:
        self._has_seen_nan = is_spoiled
        # The program may go back to the commit before a guard has had another look.
        for doubter in self.doubters if is_spoiled else ():
            doubter.take_as_confirmed()

    def begin_session(self) -> None:
        self.is_outvoted = self._has_seen_nan = False
        self.straggler_cost = self.link_cost = 0
        self.doubters.clear()
        self.publish()


findings = Findings()
runtime.after_start.append(findings.begin_session)
