"""A collective that has been submitted."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from horovod.common._native import Op
from horovod.torch.distributed.detour import Detour
from horovod.torch.distributed.timeouts import Timeout
from horovod.torch.streams import on_stream


class Pending:
    """An operation, and the function that finishes its outputs. Both are dropped once done."""

    def __init__(
        self,
        op: Op,
        finish: Callable[[Op], object] | None,
        detour: Detour | None,
        timeout: Timeout,
    ) -> None:
        self._op: Op | None = op
        self._finish = finish
        self._detour = detour  # None for CPU tensors.
        # The mode belongs to a thread, and another thread may be the one that runs `finish`.
        self._in_inference = finish is not None and torch.is_inference_mode_enabled()
        self._timeout = timeout
        self.seconds: float | None = None  # A timeout of this call's own, in place of the group's.
        self._first_polled: float | None = None
        self._timed_out: Exception | None = None
        self.blocked_thread: int | None = None  # Set if the call was made without async_op.
        self._lock = threading.Lock()

    @property
    def done(self) -> bool:
        return self._op is None

    @property
    def op(self) -> Op:
        """Only until it is done."""
        assert self._op is not None
        return self._op

    def poll(self) -> bool:
        op = self._op
        return op is None or op.poll()

    def guard(self, outputs: Iterable[Tensor]) -> None:
        """Names the tensors that get the results, which need not be the operation's own."""
        if self._detour is not None:
            self._detour.guard(outputs)

    def wait(self) -> None:
        """Each call makes its current stream wait for the results."""
        # libhvd frees its results in the order of the last stream that waited for the operation.
        # That must be the stream on which `finish` reads them, so only one thread may wait.
        with self._lock:
            if (op := self._op) is None:
                if self._timed_out:
                    raise self._timed_out
                if self._detour is not None:
                    self._detour.follow()
                return
            if not op.wait_for(self.seconds or self._timeout.seconds):
                self._expire(op)
            if self._finish is not None:
                with torch.inference_mode(self._in_inference), torch.no_grad():
                    self._finish(op)
            if self._detour is not None:
                self._detour.end_here()
            self._op = self._finish = None

    def _expire(self, op: Op) -> None:
        self._timed_out = self._timeout.expire(op, self.seconds or self._timeout.seconds)
        if self._timed_out:
            self._op = self._finish = None
            raise self._timed_out
        op.wait()

    def wait_within(self, seconds: float) -> None:
        """If that time runs out, raises an error and leaves the collective running."""
        deadline = time.monotonic() + seconds
        # Another thread that is inside wait() has the lock.
        is_free = self._lock.acquire(timeout=max(seconds, 0))
        try:
            op = self._op
            if op and not (is_free and op.wait_for(deadline - time.monotonic())):
                raise dist.DistBackendError(
                    f"{self._timeout.describe(op, seconds)} The call has not finished within "
                    "that timeout, and goes on."
                )
        finally:
            if is_free:
                self._lock.release()
        self.wait()

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Within this, wait() holds up none of the program's streams."""
        return contextlib.nullcontext() if self._detour is None else on_stream(self._detour.side)

    def settle(self) -> None:
        """Finishes the collective for a caller that does not need its results."""
        if not self.done:
            with self.aside():
                self.wait()

    def is_complete(self) -> bool:
        """Whether any stream may use the results without waiting."""
        if not self.poll() and not self._expire_if_overdue():
            return False
        if self._timed_out:
            raise self._timed_out
        self.settle()
        return self._detour is None or self._detour.is_over()

    def _expire_if_overdue(self) -> bool:
        """Polling counts as waiting, or a loop around is_completed() would never end."""
        now = time.monotonic()
        self._first_polled = self._first_polled or now
        if now - self._first_polled < (self.seconds or self._timeout.seconds):
            return False
        with self._lock, self.aside():
            if op := self._op:
                self._expire(op)
        return True
