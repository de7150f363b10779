"""Turns torch.distributed's matching by order into hvd's matching by name."""

import collections
import contextlib
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from horovod.common._native import Op
from horovod.common.agreement import fingerprint
from horovod.common.constants import (
    BARRIER,
    FIND_PROCESS_SET,
    GLOBAL_SET_ID,
    NO_REDUCTION,
)
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.runtime import runtime
from horovod.torch.distributed.completer import completer
from horovod.torch.distributed.detour import Detour
from horovod.torch.distributed.direct import DirectCalls
from horovod.torch.distributed.ordering import Order, Track, in_callback
from horovod.torch.distributed.pending import Pending
from horovod.torch.distributed.timeouts import Timeout, seconds_in
from horovod.torch.streams import on_stream, refuse_capture

# The main sequence reuses this many names in turn, because a repeated name takes the faster path.
# A name that ends in ".~" and a number tells the agent that its tensors change.
_NAMES = 64
_OWN_GROUPS = "give each thread its own new_group()"
_finding = threading.Lock()
# The groups made so far, by process set. PyTorch's own count of groups differs between ranks after
# use_local_synchronization, and on an elastic newcomer.
_groups_made: collections.Counter[int] = collections.Counter()
runtime.after_stop.append(_groups_made.clear)


def _find_set(ranks: Collection[int]) -> int:
    """PyTorch tells only a group's members of it, so each asks for the process set on its own."""
    if len(ranks) == runtime.topology.size:
        return GLOBAL_SET_ID
    arguments = None, GLOBAL_SET_ID, *NO_REDUCTION, 0, ranks
    with _finding:
        return runtime.session.run(FIND_PROCESS_SET, None, None, *arguments).value()


def _settle(pending: Pending) -> None:
    with contextlib.suppress(HorovodMismatchError):  # The Work's own wait() raises it.
        pending.settle()


def _listed(tensors: Tensor | list[Tensor] | None) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors or []


def _make_room(track: Track) -> None:
    """Waits, if need be, until the next name is free."""
    recent = track.recent
    while recent and (recent[0].done or len(recent) == _NAMES):
        _settle(recent.popleft())


def _check_threads(track: Track) -> None:
    """Threads that share a group must call in one order on all ranks, which no rank can verify."""
    thread = threading.current_thread()
    last = track.recent[-1] if track.recent else None
    # The call would overlap another thread's blocking call, so nothing has put the two in order.
    overlapped: Pending | Op | None
    overlapped = last if last and last.blocked_thread not in (None, thread.ident) else None
    if thread is not threading.main_thread():
        overlapped = track.direct_op or overlapped
    if overlapped and not overlapped.poll():
        raise ValueError(
            "two threads call collectives on one process group at the same time, so the ranks "
            f"could match them in different orders: {_OWN_GROUPS}"
        )
    if isinstance(thread, threading._DummyThread) or track.label:
        return  # Autograd's threads run while their caller waits, and callbacks have own tracks.
    previous, track.thread = track.thread, thread
    if previous not in (thread, threading.main_thread()):
        warnings.warn(
            "several threads call collectives on one process group. Unless they take turns in the "
            f"same order on every rank, the wrong tensors are combined: {_OWN_GROUPS}",
            stacklevel=1,
        )


class Channel:
    """The calls of one group. Groups with the same ranks share a process set."""

    def __init__(self, ranks: Sequence[int], timeout: Timeout) -> None:
        self._timeout = timeout
        self._session = runtime.session
        self.set_id = _find_set(ranks)
        self.name = f"group{_groups_made[self.set_id]}"
        _groups_made[self.set_id] += 1
        self._names = [f"{self.name}.~{turn}" for turn in range(_NAMES)]
        self._order = Order()
        self.direct = DirectCalls(self.set_id, self._order.main, self._names, timeout)
        self._from_callbacks: list[Pending] = []  # For barrier().
        self._side: torch.cuda.Stream | None = None  # Made for the first GPU tensor.
        self._lock = threading.Lock()

    @property
    def is_outdated(self) -> bool:
        return self._session is not runtime.session

    def _track(self) -> Track:
        # Not a HorovodInternalError, or an elastic job would reset again and again.
        if self.is_outdated and runtime.started:
            raise ValueError(
                "this process group is from before the job's last reset: make it, and all that "
                "uses it, inside the elastic function"
            )
        if in_callback():
            completer.step_aside()
        return self._order.track()

    def _next_name(self, track: Track) -> str:
        if track is self._order.main:
            return self._names[track.calls % _NAMES]
        return f"{self.name}.{track.label}.~{fingerprint(track.origin, track.calls)}"

    def _side_for(self, tensors: list[Tensor]) -> torch.cuda.Stream | None:
        if not tensors:  # A barrier, which also waits for the group's work on the GPU.
            return self._side
        if not tensors[0].is_cuda:
            return None
        if self._side is None or self._side.device != tensors[0].device:
            # PyTorch hands out the streams of each priority in turn. Futures' callbacks and most
            # programs take the ordinary ones, and must not be given this one.
            self._side = torch.cuda.Stream(tensors[0].device, priority=-1)
        return self._side

    def launch(
        self,
        submit: Callable[[], Op],
        inputs: list[Tensor],
        outputs: list[Tensor],
        finish: Callable[[Op], object] | None,
    ) -> Pending:
        if self._timeout.refusal:
            raise dist.DistBackendError(self._timeout.refusal)
        if (side := self._side_for(inputs)) is None:
            return Pending(submit(), finish, None, self._timeout)
        refuse_capture("A collective of the back end hvd", "Call it outside the graph.")
        detour = Detour(side, inputs + outputs)
        with on_stream(side):
            return Pending(submit(), finish, detour, self._timeout)

    def start(
        self,
        kind: int,
        inputs: Any,
        outputs: Any,
        *settings: Any,
        finish: Callable[[Op], object] | None = None,
        options: Any = None,
    ) -> Pending:
        """`options` are PyTorch's. They say whether the call blocks, and may hold a timeout."""
        track, blocks = self._track(), not getattr(options, "asyncOp", True)
        with track.lock:
            _check_threads(track)
            _make_room(track)
            call: tuple[Any, ...]
            call = kind, inputs, outputs, self._next_name(track), self.set_id, *settings
            submit = self._session.begin if blocks else self._session.submit
            others = [] if outputs is inputs else _listed(outputs)
            pending = self.launch(lambda: submit(*call), _listed(inputs), others, finish)
            pending.seconds = seconds_in(options)
            if blocks:
                pending.blocked_thread = threading.get_ident()
            track.calls += 1
            track.recent.append(pending)
        if in_callback():
            self._keep_for_barrier(pending)
        return pending

    def _keep_for_barrier(self, pending: Pending) -> None:
        with self._lock:
            finished = [each for each in self._from_callbacks if each.poll()]
            self._from_callbacks = [each for each in self._from_callbacks if each not in finished]
            self._from_callbacks.append(pending)
        for each in finished:
            _settle(each)

    def barrier(self, options: Any = None) -> Pending:
        """As with Gloo and NCCL, a barrier also finishes the calls that nobody has waited for."""

        def finish(_: Op) -> None:
            for pending in earlier:
                _settle(pending)
            if (side := self._side) is not None:
                torch.cuda.current_stream(side.device).wait_stream(side)

        track = self._track()
        with track.lock:
            earlier = [*track.recent, *(self._from_callbacks if track is self._order.main else ())]
            return self.start(BARRIER, None, None, finish=finish, options=options)

    def name_for_messages(self) -> bytes:
        track = self._track()
        is_main = track is self._order.main
        return (self.name if is_main else f"{self.name}.{track.label}.{track.origin}").encode()
