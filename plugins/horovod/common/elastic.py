"""Training that survives changes of its hosts: the part that all frameworks share."""

import copy
import enum
import functools
import os
import sys
from array import array
from collections.abc import Callable, Iterable
from typing import Any

from horovod.common import basics
from horovod.common.constants import ALLREDUCE, GLOBAL_SET_ID, HOSTS_ADDED, HOSTS_REMOVED, Max
from horovod.common.exceptions import (
    HorovodInternalError,
    HorovodMemoryError,
    HorovodMismatchError,
    HostsUpdatedInterrupt,
)
from horovod.common.runtime import env_flag, is_elastic, runtime

# The launcher sets this for a worker that it adds to a running job.
_NEWCOMER = "HVD_NEWCOMER"


class HostUpdateResult(enum.IntFlag):
    no_update = 0
    removed = 1
    added = 2
    mixed = 3


def _on_any_rank(name: str, *conditions: object) -> list[bool]:
    flags = array("B", map(bool, conditions))
    runtime.session.run(ALLREDUCE, flags, flags, name, GLOBAL_SET_ID, Max)
    return list(map(bool, flags))


def _copy(values: dict[str, Any]) -> dict[str, Any]:
    try:
        return copy.deepcopy(values)
    except RuntimeError:
        # PyTorch refuses to copy a tensor that has a history, such as a loss, but pickles it.
        import cloudpickle

        return cloudpickle.loads(cloudpickle.dumps(values))


class State:
    """What must outlive a reset. Subclasses define save(), restore() and sync()."""

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], None]] = []
        self._host_updates = HostUpdateResult.no_update
        self._interrupted_commit = False

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], None]]) -> None:
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self._host_updates = HostUpdateResult.no_update
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Makes the next check raise. The launcher's own updates need no such call."""
        self._host_updates |= HostUpdateResult(update_res)

    def commit(self) -> None:
        """Saves, then checks for host updates. Once it returns, every rank has saved."""
        # GPU results can be garbage after a failure that no call has reported yet.
        runtime.session.check()
        self.save()
        try:
            self.check_host_updates()
        except HostsUpdatedInterrupt:
            self._interrupted_commit = True
            raise

    def check_host_updates(self) -> None:
        """A collective: raises HostsUpdatedInterrupt on all ranks, or on none."""
        pending = runtime.session.host_updates()
        added, removed = _on_any_rank(
            "elastic.host_updates",
            pending & HOSTS_ADDED or self._host_updates & HostUpdateResult.added,
            pending & HOSTS_REMOVED or self._host_updates & HostUpdateResult.removed,
        )
        if added or removed:
            self._host_updates, self._interrupted_commit = HostUpdateResult.no_update, False
            raise HostsUpdatedInterrupt(skip_sync=not added)

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Adapts to a new set of ranks."""


class ObjectState(State):
    """Its keyword arguments become attributes, which are saved as deep copies."""

    def __init__(
        self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        if taken := [name for name in kwargs if hasattr(ObjectState, name)]:
            raise ValueError(f"{taken} can't name a state's values: its methods have these names")
        self._saved_state = _copy(kwargs)
        vars(self).update(kwargs)

    def save(self) -> None:
        self._saved_state = _copy({name: getattr(self, name) for name in self._saved_state})

    def restore(self) -> None:
        self._set_attrs()

    def sync(self) -> None:
        """Takes rank 0's last saved values."""
        if self._saved_state:
            self._saved_state = self._bcast_object(self._saved_state)
            self._set_attrs()

    def _set_attrs(self) -> None:
        for name, value in copy.deepcopy(self._saved_state).items():
            setattr(self, name, value)


def restart() -> None:
    """Leaves this generation and joins the next. A worker that is no longer wanted exits with 0."""
    basics.shutdown()
    basics.init_again()


def _can_recover(error: HorovodInternalError) -> bool:
    if isinstance(error, HorovodMismatchError | HorovodMemoryError):
        return False  # It would only happen again.
    if is_elastic():
        return True
    # A static job forms another generation only if all its ranks live, and all want one.
    try:
        _on_any_rank("elastic.alive", True)
    except HorovodInternalError:
        return False
    return True


def _synchronize(state: State, needs_sync: bool) -> None:
    # Ranks may arrive here by different routes, and newcomers always need the state.
    stateless_root = basics.rank() == 0 and env_flag(_NEWCOMER)
    needs_sync, lost = _on_any_rank("elastic.needs_sync", needs_sync, stateless_root)
    if lost:
        raise RuntimeError("the last worker that held the job's state was lost while sending it")
    if needs_sync:
        state.sync()
        os.environ.pop(_NEWCOMER, None)


def run_fn(func: Callable[..., Any], reset: Callable[[], None] = restart) -> Callable[..., Any]:
    """Makes func(state, ...) start again from the last commit after a failure or a resize.

    An adapter whose framework has its own errors turns them into HorovodInternalError in `func`.
    """

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> Any:
        needs_sync, was_reset = True, False
        while True:
            try:
                if was_reset:
                    state.on_reset()
                _synchronize(state, needs_sync)
                return func(state, *args, **kwargs)
            except HorovodInternalError as error:
                if not _can_recover(error):
                    raise
                print(f"hvd: going back to the last commit: {error}", file=sys.stderr)
                state.restore()
                needs_sync = True
            except HostsUpdatedInterrupt as interrupt:
                if not state._interrupted_commit:
                    state.save()  # Or sync() would mix saved values with newer weights.
                state._interrupted_commit = False
                needs_sync = not interrupt.skip_sync
            reset()
            was_reset = True

    return wrapper


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    return run_fn(func)
