"""Decides when a state's commits become durable, and resumes the state."""

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from horovod.common import preemption
from horovod.common.array_kinds import KINDS
from horovod.common.durable import resuming
from horovod.common.durable.claims import Claim
from horovod.common.durable.commits import Commits
from horovod.common.durable.loan import Loans, Write
from horovod.common.durable.writing import Contents, Leader, NotFinite, Team, write_share
from horovod.common.exceptions import HorovodInternalError, HorovodStateError
from horovod.common.guards.findings import findings
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.runtime import env_seconds, runtime

# How long a last write waits for the one in the background, which may be waiting for a lost rank.
_PATIENCE_SECONDS = 2


class Durable(Protocol):
    def _contents(self) -> Contents: ...
    def _resume(self, checkpoint: dict[str, Any], extras: dict[str, Any]) -> None: ...


class Keeper:
    """For the training thread, but for flush(), which the thread for SIGTERM calls too."""

    def __init__(self, state: Durable, folder: Path, number: int) -> None:
        """`number` tells this program's states apart."""
        self._tag = number
        self._state, self._folder, self._pid = state, folder, os.getpid()
        self._interval = env_seconds("HVD_STATE_INTERVAL", 60)
        self._loans = Loans()
        self._contents = state._contents()
        self._leader = Leader(Commits(folder), self._contents.outline(), set())
        self._leader.note_finite(self._contents)
        self._is_ours = (
            False  # The folder is known to be neither another job's nor another model's.
        )
        self._claim: Claim | None = None
        self._job = os.environ.get("HVD_JOB_ID") or os.environ.get("SLURM_JOB_ID", "")
        self._job += "." + os.urandom(3).hex()  # A scheduler's job may run several of ours.
        self._team: Team | None = None
        self._writer: threading.Thread | None = None
        self._flushing = threading.Lock()
        self._number = 0  # Of the last commit.
        self._highest_written = 0
        self._durable_version = 0
        self._due_at = -math.inf
        self._complaint: type | None = None  # Each kind of failure is reported once in a row.
        self.has_state = False
        self.leaders: set[int] = set()  # The ranks that lead a team, in this generation.
        preemption.last_wishes.add(self.flush)
        atexit.register(self._close)

    @contextlib.contextmanager
    def overwriting(self, write: Write) -> Iterator[None]:
        with self._loans.overwriting(write) as is_outermost:
            yield
            if is_outermost:
                self._contents = self._state._contents()
                for kind in KINDS.values():
                    kind.publish()

    def open(self) -> None:
        """A collective, for the start of each generation. At the job's start, it resumes rank 0."""
        self._await_writer()
        self._job, has_state = broadcast_object((self._job, self.has_state), name="state.job")
        problem, leader, highest, rank = None, None, 0, runtime.topology.rank
        try:
            self._claim = self._claim or Claim(self._folder, self._job)
        except OSError as error:
            problem = f"the state folder {self._folder} can't be used: {error}"
        claim = self._claim
        names = allgather_object(claim and claim.name, "state.claims")
        try:
            if claim:
                leader = next((r for r, it in enumerate(names) if it and claim.sees(it)), rank)
            if claim and leader == rank:
                highest = self._take_over(claim, has_state)
        except (OSError, HorovodStateError) as error:
            problem, leader = str(error), None
        own = leader, max(self._number, self._highest_written, highest), problem
        leaders, numbers, problems = zip(*allgather_object(own, "state.teams"), strict=True)
        if any(problems) and not has_state:
            raise HorovodStateError(next(filter(None, problems)))
        if problem:
            print(f"hvd: warning: rank {rank} writes no commits: {problem}", file=sys.stderr)
        # A leader that has left may still write the next number.
        self._number = max(numbers) + 1 if any(numbers) else 0
        if not has_state:
            self._resume(leads=leader == rank)
        self._team = None
        self.leaders = {it for it in leaders if it is not None}
        if claim and leader is not None and leaders[leader] == leader:
            shares = {r: claim.share_of(names[r]) for r, it in enumerate(leaders) if it == leader}
            self._team, self._is_ours = Team(runtime.session, self._tag, rank, shares), True

    def _take_over(self, claim: Claim, is_under_way: bool) -> int:
        """Returns the highest number of a commit in the folder."""
        if self._is_ours:
            list(claim.clear_away_dead())
        else:
            claim.refuse_rivals()
        # At the job's start, resuming does this. Later a new host may bring a folder of its own.
        if (
            not self._is_ours
            and is_under_way
            and (manifest := self._leader.commits.newest_manifest())
        ):
            resuming.refuse_other_model(self._folder, manifest, self._leader.origin)
        return self._leader.commits.highest_number()

    def _resume(self, leads: bool) -> None:
        led = self._leader.commits if leads else None
        if values := resuming.load_newest(led, self._leader.origin):
            with self.overwriting(Write.WHOLE):
                self._state._resume(values["checkpoint"], values["extras"])
            self._leader.note_finite(self._contents)
        self._durable_version = self._loans.version

    @property
    def is_due(self) -> bool:
        return self._leads and time.monotonic() >= self._due_at and not findings.is_doubted

    @property
    def is_busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    @property
    def _leads(self) -> bool:
        return self._team is not None and self._team.leader == self._team.rank

    def after_commit(self, writes: bool, together: bool) -> None:
        """With `together`, all ranks are here with the same arguments."""
        self._number += 1
        team = self._team
        together = together and team is not None and team.session is runtime.session
        if not writes or not team or not (together or self._leads):
            return
        self._due_at = time.monotonic() + self._interval
        self._loans.borrow()
        arguments = self._contents, team if together else team.alone(), self._next_number()
        self._writer = threading.Thread(
            target=self._write_in_background, args=arguments, name="hvd-state", daemon=True
        )
        self._writer.start()

    def flush(self, for_good: bool = False) -> None:
        """Writes the last commit without other ranks. With `for_good`, no commit may follow."""
        is_whole = self._loans.borrow()
        try:
            self._await_writer(_PATIENCE_SECONDS if for_good else None)
            with self._flushing:
                team, is_new = self._team, self._loans.version != self._durable_version
                is_sound = self.has_state and is_whole and not findings.is_doubted
                if team and self._leads and is_sound and is_new:
                    self._lead(self._contents, team.alone(), self._next_number(), None)
        finally:
            if not for_good:
                self._loans.give_back()

    def _await_writer(self, seconds: float | None = None) -> None:
        if writer := self._writer:
            writer.join(seconds)

    def _next_number(self) -> int:
        number = self._highest_written = max(self._number, self._highest_written + 1)
        return number

    def _write_in_background(self, contents: Contents, team: Team, number: int) -> None:
        give_back = functools.cache(self._loans.give_back)  # Only the first call counts.
        try:
            if team.leader == team.rank:
                self._lead(contents, team, number, give_back)
            else:
                write_share(contents, team, give_back)
        except HorovodInternalError:
            pass  # The training thread gets the same error.
        finally:
            give_back()

    def _lead(
        self, contents: Contents, team: Team, number: int, give_back: Callable[[], None] | None
    ) -> None:
        version = self._loans.version
        try:
            self._leader.write(contents, team, number, give_back)
        except HorovodInternalError:
            self._due_at = -math.inf
            raise
        except Exception as error:  # Such as a full disk, or a value that can't be pickled.
            reason = f"{error} is not finite" if isinstance(error, NotFinite) else error
            if self._complaint is not type(error):
                print(
                    f"hvd: warning: commit {number} was not written to {self._folder}, which keeps "
                    f"its earlier ones: {reason}",
                    file=sys.stderr,
                )
            self._complaint = type(error)
        else:
            self._durable_version, self._complaint = version, None

    def _close(self) -> None:
        if self._claim and self._pid == os.getpid():
            self.flush()
            self._claim.release()
