"""Turns torch.distributed's matching by order into hvd's matching by name."""

import collections
import contextlib
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from horovod.common._native import Op
from horovod.common.constants import (
    BARRIER,
    BROADCAST,
    FIND_PROCESS_SET,
    GLOBAL_SET_ID,
    NO_REDUCTION,
)
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.runtime import runtime
from horovod.torch.distributed.work import Pending

# Names go round, because a repeated name takes the faster path. Their ".~" tells the agent so.
_NAMES = 64
_finding = threading.Lock()


def _find_set(ranks: Collection[int]) -> int:
    """PyTorch tells only a group's members of it, so each asks for the process set on its own."""
    if len(ranks) == runtime.topology.size:
        return GLOBAL_SET_ID
    arguments = None, GLOBAL_SET_ID, *NO_REDUCTION, 0, ranks
    with _finding:
        return runtime.session.run(FIND_PROCESS_SET, None, None, *arguments).value()


def _settle(pending: Pending) -> None:
    with contextlib.suppress(HorovodMismatchError):  # That is for its own caller to hear.
        pending.wait()


class Channel:
    """The calls of one group. Groups with the same ranks share a process set."""

    def __init__(self, name: str, ranks: Sequence[int]) -> None:
        self._name = name
        self._session = runtime.session
        self._set_id = _find_set(ranks)
        self._names = [f"group{name}.~{turn}" for turn in range(_NAMES)]
        # Not yet seen to finish, oldest first.
        self._recent: collections.deque[Pending] = collections.deque()
        self._turn = 0
        self._pair_ids: dict[frozenset[int], int] = {}
        self._messages: collections.Counter[tuple[int, int, int]] = collections.Counter()
        self._lock = threading.RLock()

    def start(
        self,
        kind: int,
        inputs: Any,
        outputs: Any,
        *settings: Any,
        finish: Callable[[Op], object] | None = None,
    ) -> Pending:
        with self._lock:
            self._make_room()
            turn = self._turn
            op = self._session.submit(
                kind, inputs, outputs, self._names[turn], self._set_id, *settings
            )
            self._turn = (turn + 1) % _NAMES
            self._recent.append(pending := Pending(op, finish))
        return pending

    def barrier(self) -> Pending:
        """As with Gloo and NCCL, it also finishes the calls that nobody has waited for."""
        with self._lock:
            earlier = list(self._recent)
            return self.start(BARRIER, None, None, finish=lambda _: [*map(_settle, earlier)])

    def _make_room(self) -> None:
        """Waits, if need be, until the next name is free."""
        recent = self._recent
        while recent and (recent[0].done or len(recent) == _NAMES):
            _settle(recent.popleft())

    def transfer(
        self,
        tensor: Tensor,
        source: int,
        target: int,
        tag: int,
        finish: Callable[[Op], object] | None,
    ) -> Pending:
        """A message is a broadcast between two ranks."""
        if source == target:
            raise ValueError("a rank can't send to itself")
        with self._lock:
            pair = frozenset((source, target))
            if pair not in self._pair_ids:
                self._pair_ids[pair] = _find_set(pair)
            number = self._messages[source, target, tag]
            name = f"group{self._name}.send.{source}to{target}.tag{tag}.{number}"
            arguments = name, self._pair_ids[pair], *NO_REDUCTION, source
            op = self._session.submit(BROADCAST, tensor, tensor, *arguments)
            self._messages[source, target, tag] += 1
        return Pending(op, finish)
