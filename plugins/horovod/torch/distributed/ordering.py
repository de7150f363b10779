"""Splits a program into sequences, within which torch.distributed's calls have a definite order.

torch.distributed matches calls by their order. A future's callback has no place in that order: it
runs whenever the future completes, on whichever thread. So each callback is a sequence of its own.
A callback is identified by its function and by the point at which the program attached it, which
are the same on all ranks. All other calls form the main sequence, whichever thread makes them.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from horovod.common._native import Op
from horovod.common.agreement import fingerprint
from horovod.torch.distributed.pending import Pending

# checkpoint.async_save() calls collectives from this thread, while training goes on.
_SAVING_THREAD = "AsyncCheckpointExecutor"
MAIN_THREAD = threading.main_thread()


class Track:
    """The calls of one sequence on one group."""

    def __init__(self, label: str | None = None, origin: int = 0) -> None:
        self.label = label  # None for the program's main sequence.
        self.origin = origin  # Tells apart the sequences that share a label.
        self.calls = 0
        self.thread = MAIN_THREAD  # The thread that made the last call.
        # The calls that are not yet known to have finished, oldest first.
        self.recent: collections.deque[Pending] = collections.deque()
        self.direct_op: Op | None = None  # The call in which DirectCalls.run() is waiting.
        self.lock = threading.RLock()


class Order:
    """One group's tracks."""

    def __init__(self) -> None:
        self.main, self.saving = Track(), Track(_SAVING_THREAD)
        with _lock:
            _orders.add(self)

    def track(self) -> Track:
        """The track of the sequence that this thread is running."""
        return this_thread.sequence.track(self)


class _Sequence:
    """A callback, or the code of one thread outside all callbacks."""

    def __init__(self, label: str | None, origins: dict[Order, int] | None = None) -> None:
        self.label = label
        self._origins = origins or {}
        self._tracks: dict[Order, Track] = {}
        # For each group: the callbacks attached since that number of calls, by label.
        self._attached: weakref.WeakKeyDictionary[Order, tuple[int, collections.Counter[str]]]
        self._attached = weakref.WeakKeyDictionary()

    def track(self, order: Order) -> Track:
        if self.label is None:
            return order.main
        if self.label == _SAVING_THREAD:
            return order.saving
        if order not in self._tracks:
            self._tracks[order] = Track(self.label, self._origins.get(order, 0))
        return self._tracks[order]

    def branch(self, label: str) -> "_Sequence":
        """The sequence of a callback that this sequence attaches now.

        Its origin differs by group, because only a group's members share that group's count of
        calls. Callbacks are counted by label, so that one rank may attach more, as for a log.
        """
        with _lock:
            orders = list(_orders)
        origins = {}
        for order in orders:
            track = self.track(order)
            calls, attached = self._attached.get(order, (None, None))
            if calls != track.calls or attached is None:
                attached = collections.Counter()
                self._attached[order] = track.calls, attached
            attached[label] += 1
            origins[order] = fingerprint(track.label, track.origin, track.calls, attached[label])
        return _Sequence(label, origins)


class _Thread(threading.local):
    def __init__(self) -> None:
        thread = threading.current_thread()
        label = _SAVING_THREAD if thread.name.startswith(_SAVING_THREAD) else None
        self.sequence = MAIN_SEQUENCE if thread is MAIN_THREAD else _Sequence(label)


MAIN_SEQUENCE = _Sequence(None)  # The main thread's code outside all callbacks.
this_thread = _Thread()
_orders: weakref.WeakSet[Order] = weakref.WeakSet()
_lock = threading.Lock()


def in_callback() -> bool:
    return this_thread.sequence.label not in (None, _SAVING_THREAD)


def _label(callback: Callable[..., Any]) -> str:
    function = getattr(callback, "func", callback)  # Of a functools.partial.
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"{name[:100]}:{code.co_firstlineno if code else 0}"


def _following(attach: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(attach)
    def attach_as_sequence(future: Any, callback: Callable[[Any], Any]) -> Any:
        sequence = this_thread.sequence.branch(_label(callback))

        def run(finished: Any) -> Any:
            outer, this_thread.sequence = this_thread.sequence, sequence
            try:
                return callback(finished)
            finally:
                this_thread.sequence = outer

        return attach(future, run)

    return attach_as_sequence


@functools.cache
def follow_callbacks() -> None:
    """From now on, each callback that Python attaches to a future runs as its own sequence.

    A subclass of Future would not do: then() and collect_all() return PyTorch's own class.
    """
    for method in ("then", "add_done_callback"):
        setattr(torch._C.Future, method, _following(getattr(torch._C.Future, method)))
