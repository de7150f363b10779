"""The short way for the usual call: a blocking one, from the main thread, on CPU tensors."""

from collections.abc import Sequence
from typing import Any

from horovod.common._native import Op
from horovod.common.runtime import runtime
from horovod.torch.distributed.ordering import MAIN_SEQUENCE, MAIN_THREAD, Track, this_thread
from horovod.torch.distributed.pending import Pending
from horovod.torch.distributed.timeouts import Timeout, seconds_in

# A call that takes longer no longer minds the cost of a Pending.
BRIEF_SECONDS = 0.05


class DirectCalls:
    """Its calls take the same names as Channel.start(), so each rank may choose either way."""

    def __init__(self, set_id: int, track: Track, names: Sequence[str], timeout: Timeout) -> None:
        self._session, self._begin = runtime.session, runtime.session.begin
        self._set_id, self._track, self._names, self._timeout = set_id, track, names, timeout

    def run(
        self,
        options: Any,
        kind: int,
        source: Any,
        target: Any,
        reduce_op: int = 0,
        root: int = 0,
        splits: list[int] | None = None,
    ) -> Op | None:
        """Returns the finished operation, or None if the call must go through Channel.start()."""
        track, names = self._track, self._names
        if this_thread.sequence is not MAIN_SEQUENCE or self._timeout.refusal:
            return None
        if self._session is not runtime.session:
            return None
        with track.lock:
            while track.recent and track.recent[0].done:
                track.recent.popleft()
            if track.recent or track.direct_op or track.thread is not MAIN_THREAD:
                return None
            name = names[track.calls % len(names)]
            op = track.direct_op = self._begin(
                kind, source, target, name, self._set_id, reduce_op, 1.0, 1.0, root, splits
            )
            track.calls += 1
        try:
            if not op.wait_for(BRIEF_SECONDS):
                self._wait_long(op, options)
        finally:
            track.direct_op = None
        return op

    def _wait_long(self, op: Op, options: Any) -> None:
        pending = Pending(op, None, None, self._timeout)
        pending.seconds = seconds_in(options)
        with self._track.lock:
            # A signal's handler may raise, and leave the call running.
            self._track.recent.append(pending)
        pending.wait()
