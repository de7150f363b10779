"""This process's membership in a job."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

from horovod.common import _native, hooks, preemption
from horovod.common.exceptions import HorovodInternalError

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

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *_: Any) -> NoReturn:
        raise HorovodInternalError(self._message)

    submit = run = wait_all = check = host_updates = address = _refuse


def env_flag(name: str) -> bool:
    """Horovod's boolean variables are integers above 0."""
    value = os.environ.get(name, "").strip() or "0"
    try:
        return int(value) > 0
    except ValueError:
        raise ValueError(f"{name} must be 0 or 1, not {value!r}") from None


def is_elastic() -> bool:
    return env_flag("HOROVOD_ELASTIC")


class Runtime:
    """Owns the session. Adapters submit through `session`, which every init() replaces."""

    def __init__(self) -> None:
        self.session = cast(_native.Session, _NoSession(_NOT_INITIALIZED))
        self._topology: Topology | None = None
        # Adapters add to these, to follow the session's life.
        self.after_start: list[Callable[[], None]] = []
        self.after_stop: list[Callable[[], None]] = []

    @property
    def started(self) -> bool:
        return self._topology is not None

    @property
    def topology(self) -> Topology:
        if self._topology is None:
            raise ValueError(_NOT_INITIALIZED)
        return self._topology

    def start(self, ranks: Sequence[int]) -> None:
        if is_elastic():
            preemption.leave_on_sigterm()
        self.session = _native.init(hooks, ranks)
        self._topology = Topology(*self.session.topology())
        if is_elastic():
            self._export_topology()
        for callback in self.after_start:
            callback()

    def stop(self) -> None:
        if not self.started:
            return
        self.session.shutdown()
        self._topology = None
        message = "Horovod has been shut down; use hvd.init() to start again."
        self.session = cast(_native.Session, _NoSession(message))
        for callback in self.after_stop:
            callback()

    def _export_topology(self) -> None:
        if "HOROVOD_RANK" in os.environ:
            # The first rank names this worker for good.
            os.environ.setdefault("HVD_WORKER_ID", os.environ["HOROVOD_RANK"])
        for field in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"):
            os.environ[f"HOROVOD_{field.upper()}"] = str(getattr(self.topology, field))


runtime = Runtime()
