"""What an elastic job commits, restores and synchronizes: the part that all frameworks share."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import numbers
import sys
import types
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numpy as np

from horovod.common.agreement import count_ranks, on_any_rank
from horovod.common.array_kinds import NUMPY, non_finite_arrays
from horovod.common.constants import HOSTS_ADDED, HOSTS_REMOVED
from horovod.common.durable.keeper import Keeper
from horovod.common.durable.loan import Write
from horovod.common.durable.writing import Contents
from horovod.common.exceptions import HorovodStateError, HostsUpdatedInterrupt
from horovod.common.guards.findings import findings
from horovod.common.runtime import runtime
from horovod.common.shares.vault import Vault
from horovod.common.snapshot import deep_copy, retake
from horovod.common.time_summary import time_summary

_Method = TypeVar("_Method", bound=Callable[..., Any])


_WRITES = {"save": Write.COMMIT, "sync": Write.WHOLE}


def overwrites_commit(method: _Method) -> _Method:
    """For methods that change the saved values, which a state folder's writer may be reading."""

    @functools.wraps(method)
    def waiting(self: "State", *args: Any) -> Any:
        if self._keeper is None:
            return method(self, *args)
        with self._keeper.overwriting(_WRITES.get(method.__name__, Write.PART)):
            return method(self, *args)

    return cast(_Method, waiting)


def has_own_restore(holder: Any) -> bool:
    """Such a state or handler keeps its commit in attributes that only the program knows."""
    return not type(holder).restore.__module__.startswith("horovod.")


class HostUpdateResult(enum.IntFlag):
    no_update = 0
    removed = 1
    added = 2
    mixed = 3


class _Missing(enum.Enum):
    """The saved value of an attribute that the program has deleted."""

    ATTRIBUTE = 0


def _is_data(value: Any) -> bool:
    """Whether `value` is made of numbers, text and arrays, unlike a file or a data loader."""
    if isinstance(value, dict):
        return all(map(_is_data, value.items()))
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return all(map(_is_data, value))
    if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
        return _is_data(dict(getattr(value, "__dict__", {})))
    scalars = numbers.Number | str | bytes | enum.Enum
    return value is None or isinstance(value, scalars) or hasattr(type(value), "__array__")


class State:
    """What must outlive a reset. Subclasses define save(), restore() and sync()."""

    _keeper: Keeper | None = None  # Set by run(), if there is a state folder.
    _is_spoiled = False  # The last commit() found NaNs, and so kept the commit before it.

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], None]] = []
        self._host_updates = HostUpdateResult.no_update
        self._interrupted_commit = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no state folder."""
        return {name: value for name, value in vars(self).items() if name != "_keeper"}

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], None]]) -> None:
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self._host_updates = HostUpdateResult.no_update
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Makes the next check_host_updates() raise. The launcher's updates need no such call."""
        self._host_updates |= HostUpdateResult(update_res)

    def commit(self) -> None:
        """Saves, then checks for host updates. Once it returns, every rank has saved."""
        # GPU results can be garbage after a failure that no call has reported yet.
        runtime.session.check()
        self._stage_shares(is_commit=True)
        keeper, topology = self._keeper, runtime.topology
        votes: list[Any] = [True, keeper and keeper.is_due, keeper and keeper.is_busy]
        # A subclass with a check of its own may not commit on all ranks.
        if type(self).check_host_updates is State.check_host_updates:
            # This also fails if another host's failure has spoiled results, and its news is late.
            present, due, busy, doubts = count_ranks("elastic.checked", *votes, findings.doubts())
        else:
            present, due, busy, doubts = *votes, False
        self._is_spoiled = bool(doubts) and self._would_spoil_commit()
        if not self._is_spoiled:
            self._save_commit()
        for vault in self._vaults():
            vault.unstage()
        if keeper and not self._is_spoiled:
            keeper.after_commit(writes=bool(due and not busy), together=present == topology.size)
        try:
            self.check_host_updates()
        except HostsUpdatedInterrupt:
            self._interrupted_commit = True
            raise

    def check_host_updates(self) -> None:
        """A collective: raises HostsUpdatedInterrupt on all ranks, or on none."""
        pending = runtime.session.host_updates()
        # Replicas that differ are mended as a newcomer is brought in.
        added, removed = on_any_rank(
            "elastic.host_updates",
            pending & HOSTS_ADDED
            or self._host_updates & HostUpdateResult.added
            or findings.is_outvoted,
            pending & HOSTS_REMOVED or self._host_updates & HostUpdateResult.removed,
        )
        if added or removed:
            # The reset would save the present state.
            (doubts,) = on_any_rank("elastic.doubts", findings.doubts())
            self._is_spoiled = doubts and self._would_spoil_commit()
            if self._vaults():
                self._hand_over_shares(some_leave=removed)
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

    def _overwriting(self, write: Write = Write.WHOLE) -> AbstractContextManager[None]:
        """For calls of methods that a program's own class may override."""
        return self._keeper.overwriting(write) if self._keeper else contextlib.nullcontext()

    def _save_commit(self) -> None:
        with self._overwriting(Write.COMMIT):
            self.save()
        time_summary.note_progress()

    def _vaults(self) -> list[Vault]:
        """Those of the sharded optimizers, in an order that all ranks share."""
        return []

    def _stage_shares(self, is_commit: bool, on_every_host: bool = False) -> None:
        """A collective that precedes a save(). A folder's leader must be able to write alone."""
        for vault in self._vaults():
            vault.stage(self._keeper.leaders if self._keeper else (), on_every_host, is_commit)

    def _hand_over_shares(self, some_leave: bool) -> None:
        """A collective. Any number of ranks may leave, and no rank knows yet which."""
        if self._is_spoiled:
            self.restore()
        self._stage_shares(is_commit=True, on_every_host=some_leave)
        with self._overwriting():
            self.save()

    def _would_spoil_commit(self) -> bool:
        """A collective: whether an array that was finite at the last commit no longer is.

        Only rank 0's count, since that is the state which the job would go on from.
        """
        present, saved = self._arrays_now_and_saved() if runtime.topology.rank == 0 else ({}, {})
        earlier = set(non_finite_arrays(saved))
        spoiled = next((it for it in non_finite_arrays(present) if it not in earlier), None)
        (anywhere,) = on_any_rank("elastic.spoiled", spoiled)
        if spoiled and not self._is_spoiled:
            print(
                f"hvd: warning: {spoiled} is not finite, so commit() keeps the last commit. "
                "state.restore() goes back to it.",
                file=sys.stderr,
            )
        findings.settle_doubts(anywhere)
        return anywhere

    def _arrays_now_and_saved(self) -> tuple[Any, Any]:
        """The model's parameters and their committed copies, in like nests of dicts and lists."""
        return {}, {}

    def _contents(self) -> Contents:
        """The last commit, for a state folder."""
        raise HorovodStateError(
            f"a state folder can't hold a {type(self).__name__}, which has a restore() of its own: "
            "use one of hvd's states, and pass it all values as keyword arguments"
        )

    def _resume(self, checkpoint: dict[str, Any], extras: dict[str, Any]) -> None:
        """The reverse of _contents(): makes that the last commit and the present state."""
        raise NotImplementedError


class ObjectState(State):
    """A state whose keyword arguments become attributes, which are saved as deep copies."""

    def __init__(
        self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        if taken := [name for name in kwargs if hasattr(ObjectState, name)]:
            raise ValueError(f"{taken} can't name a state's values: its methods have these names")
        self._saved_state = deep_copy(kwargs)
        vars(self).update(kwargs)
        self._own_attributes = vars(self).keys() - kwargs.keys()

    @overwrites_commit
    def save(self) -> None:
        values = {name: getattr(self, name, _Missing.ATTRIBUTE) for name in self._saved_state}
        # Only NumPy's arrays, since a deep copy of PyTorch's tensors keeps views together.
        self._saved_state = retake(self._saved_state, values, {np.ndarray: NUMPY})

    def restore(self) -> None:
        self._set_attrs()

    @overwrites_commit
    def sync(self) -> None:
        """Takes rank 0's last saved values, and those of its added attributes that this rank lacks.

        Attributes added after construction are not saved, and may be meant for one rank.
        """
        saved, added = self._bcast_object((self._saved_state, sorted(self._added_attributes())))
        dropped = self._saved_state.keys() - saved.keys()
        lacking = [name for name in added if name in dropped or not hasattr(self, name)]
        values = self._take_added(added, lacking) if added else {}
        for name in dropped:
            vars(self).pop(name, None)
        self._saved_state = saved
        self._set_attrs()
        for name in values.keys() & lacking:
            setattr(self, name, values[name])

    def _arrays_now_and_saved(self) -> tuple[Any, Any]:
        return {name: vars(self).get(name) for name in self._saved_state}, self._saved_state

    def _contents(self) -> Contents:
        if has_own_restore(self):
            return super()._contents()
        values = {k: v for k, v in self._saved_state.items() if v is not _Missing.ATTRIBUTE}
        deleted = [name for name in self._saved_state if name not in values]
        kinds = dict.fromkeys(self._saved_state, "a value")
        return Contents(values, lambda: {"deleted": deleted}, kinds, tuple(values))

    def _resume(self, checkpoint: dict[str, Any], extras: dict[str, Any]) -> None:
        self._saved_state = checkpoint | dict.fromkeys(extras["deleted"], _Missing.ATTRIBUTE)
        self._set_attrs()

    def _take_added(self, added: list[str], lacking: list[str]) -> dict[str, Any]:
        """Rank 0's values of the attributes that some rank lacks, if they are plain data."""
        needed = on_any_rank("elastic.added", *(name in lacking for name in added))
        values = {name: vars(self).get(name) for name in itertools.compress(added, needed)}
        return self._bcast_object({k: v for k, v in values.items() if _is_data(v)})

    def _added_attributes(self) -> dict[str, Any]:
        others = self._own_attributes | self._saved_state.keys()
        return {k: v for k, v in vars(self).items() if k not in others and not k.startswith("_")}

    def _save_value(self, name: str, value: Any) -> None:
        self._saved_state.update(deep_copy({name: value}))

    def _set_attrs(self) -> None:
        for name, value in copy.deepcopy(self._saved_state).items():
            if value is _Missing.ATTRIBUTE:
                vars(self).pop(name, None)
            else:
                setattr(self, name, value)
