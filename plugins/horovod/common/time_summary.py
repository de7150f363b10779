"""Where a job's time went, for HVD_TIME_SUMMARY."""

import atexit
import os
import sys
import time
from typing import NamedTuple

from horovod.common import supervisor
from horovod.common.runtime import env_flag, runtime


class _Mark(NamedTuple):
    at: float
    waited: float  # Since the first init().


class TimeSummary:
    """Rank 0's view, from its first init(). In an elastic job that is the oldest worker's."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._rank = self._pid = 0
        self._waited_earlier = 0.0  # In the sessions that have ended.
        self._kept = _Mark(0, 0)  # The work up to here would outlast a failure.
        self._is_recovering = False
        self._recovery = self._waited_in_recovery = 0.0

    def after_start(self) -> None:
        if runtime.in_child or not env_flag("HVD_TIME_SUMMARY"):
            return
        self._rank, self._pid = runtime.topology.rank, os.getpid()
        if self._began is None:
            self._began = time.monotonic()
            self._kept = self._now()
            atexit.register(self._report)

    def before_stop(self) -> None:
        self._waited_earlier = self._now().waited

    def note_progress(self) -> None:
        """Call it at each commit, and when training starts or resumes."""
        if self._began is None:
            return
        before, self._kept = self._kept, self._now()
        if self._is_recovering:
            self._recovery += self._kept.at - before.at
            self._waited_in_recovery += self._kept.waited - before.waited
        self._is_recovering = False

    def note_reset(self) -> None:
        self._is_recovering = True

    def _now(self) -> _Mark:
        is_rank = runtime.started and not runtime.in_child
        waited = runtime.session.vitals()[1] if is_rank else 0
        return _Mark(time.monotonic(), self._waited_earlier + waited)

    def _report(self) -> None:
        if self._began is None or self._rank != 0 or self._pid != os.getpid():
            return
        self.note_progress()
        total = self._kept.at - self._began
        recovery = self._recovery / total
        waiting = min((self._kept.waited - self._waited_in_recovery) / total, 1 - recovery)
        line = (
            f"of {total:.1f} s, {1 - waiting - recovery:.1%} went to training, {waiting:.1%} to "
            f"waiting for other ranks and {recovery:.1%} to recovery"
        )
        if not supervisor.tell(supervisor.Note.LAST_LINE, line):
            print(f"hvd: {line}", file=sys.stderr)


time_summary = TimeSummary()
runtime.after_start.append(time_summary.after_start)
runtime.before_stop.append(time_summary.before_stop)
