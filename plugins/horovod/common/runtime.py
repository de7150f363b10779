"""This process's membership in a job."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

from horovod.common import (
    _native,
    children,
    hooks,
    launchers,
    preemption,
    rank_hooks,
    supervisor,
    tracebacks,
)
from horovod.common.exceptions import HorovodChildError, HorovodInternalError

_NOT_INITIALIZED = "Horovod has not been initialized; use hvd.init()."


class Topology(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    is_homogeneous: int
    host_count: int
    generation: int


class _NoSession:
    """Stands in for the session, so that collectives need not test for one."""

    _error = HorovodInternalError

    def __init__(self, message: str, reported_end: bool = False) -> None:
        self._message = message
        self._reported_end = reported_end

    def reported_end(self) -> bool:
        return self._reported_end

    def _refuse(self, *_: Any) -> NoReturn:
        raise self._error(self._message)

    submit = begin = run = send = receive = as_rows = wait_all = _refuse
    check = host_updates = address = scan_inputs = vitals = report_findings = _refuse


class _ChildSession(_NoSession):
    """The session of a rank's child process: it refuses collectives, and leaves the job alone."""

    _error = HorovodChildError

    def __init__(self, rank: int, pid: int) -> None:
        super().__init__(
            f"this process is a child of rank {rank} (pid {pid}), which has joined the job, so it "
            "can't take part in collectives. If it is a loader's worker that imports your script, "
            'put the collectives under `if __name__ == "__main__":`.'
        )

    def _ignore(self, *_: Any) -> None:
        pass

    shutdown = start_timeline = stop_timeline = _ignore


def env_flag(name: str) -> bool:
    """Horovod's boolean variables are integers above 0."""
    value = os.environ.get(name, "").strip() or "0"
    try:
        return int(value) > 0
    except ValueError:
        raise ValueError(f"{name} must be 0 or 1, not {value!r}") from None


def env_seconds(name: str, default: float) -> float:
    value = os.environ.get(name, "").strip()
    try:
        if 0 <= (seconds := float(value or default)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise ValueError(f"{name} must be a number of seconds from 0, not {value!r}")


def is_elastic() -> bool:
    return env_flag("HOROVOD_ELASTIC")


def forces_exchange() -> bool:
    """Whether a lone rank takes the whole path, to measure it. The agent checks the value."""
    value = os.environ.get("HVD_FORCE_EXCHANGE", "").strip().lower()
    return int(value) > 0 if value.isdigit() else value in ("true", "t", "yes", "y")


class Runtime:
    """Owns the session. Adapters submit through `session`, which every init() replaces."""

    def __init__(self) -> None:
        self.session = cast(_native.Session, _NoSession(_NOT_INITIALIZED))
        self._topology: Topology | None = None
        self._publisher = children.Publisher()
        self._parent: children.Notice | None = None
        self._joined_pid: int | None = None
        # Adapters add callbacks here, to reset what belongs to one session.
        self.after_start: list[Callable[[], None]] = []
        self.before_stop: list[Callable[[], None]] = []
        self.after_stop: list[Callable[[], None]] = []

    @property
    def started(self) -> bool:
        return self._topology is not None

    @property
    def in_child(self) -> bool:
        """Whether the session is not this process's own, but that of an ancestor."""
        return self.started and self._joined_pid != os.getpid()

    @property
    def topology(self) -> Topology:
        if self._topology is None:
            raise ValueError(_NOT_INITIALIZED)
        return self._topology

    def start(self, ranks: Sequence[int]) -> None:
        self._parent = children.find_parent_rank()
        if self._parent:
            self._topology, self._joined_pid = Topology(*self._parent.topology), None
            self._become_child_of(self._parent.pid)
        else:
            self._join(ranks)
        for callback in self.after_start:
            callback()

    def _join(self, ranks: Sequence[int]) -> None:
        supervisor.wait_for_slot()
        if is_elastic():
            preemption.leave_on_sigterm()
        self.session = _native.init(hooks, ranks)
        self._topology, self._joined_pid = Topology(*self.session.topology()), os.getpid()
        if is_elastic():
            self._export_topology()
        if rank_hooks.is_hvdruns_launch():  # A subset or an elastic job renumbers the ranks.
            self.export_for_pytorch()
        self._publisher.announce_join(self._topology)
        if launchers.SUPERVISED in launchers.present():
            tracebacks.shorten(lambda: self.session)

    def after_fork(self) -> None:
        if self.started and self._joined_pid is not None:
            self._become_child_of(self._joined_pid)

    def _become_child_of(self, pid: int) -> None:
        self.session = cast(_native.Session, _ChildSession(self.topology.rank, pid))

    def follow_parent(self) -> None:
        """In a rank's child, takes that rank's present topology."""
        if self._parent:
            self._topology = Topology(*children.latest(self._parent).topology)

    def stop(self) -> None:
        if not self.started:
            return
        for callback in self.before_stop:
            callback()
        reported_end = self.session.reported_end()
        self.session.shutdown()
        if not is_elastic():  # An elastic worker keeps its place between generations.
            self._publisher.announce_leave()
        self._topology = None
        message = "Horovod has been shut down; use hvd.init() to start again."
        self.session = cast(_native.Session, _NoSession(message, reported_end))
        for callback in self.after_stop:
            callback()

    def _export_topology(self) -> None:
        if "HOROVOD_RANK" in os.environ:
            # A worker's id is its first rank, which must survive the renumbering below.
            os.environ.setdefault("HVD_WORKER_ID", os.environ["HOROVOD_RANK"])
        for field in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"):
            os.environ[f"HOROVOD_{field.upper()}"] = str(getattr(self.topology, field))

    def export_for_pytorch(self) -> None:
        place = self.topology
        os.environ.update(
            RANK=str(place.rank),
            WORLD_SIZE=str(place.size),
            LOCAL_RANK=str(place.local_rank),
            LOCAL_WORLD_SIZE=str(place.local_size),
        )


runtime = Runtime()
os.register_at_fork(after_in_child=runtime.after_fork)
