"""A collective that has been submitted."""

import threading
from collections.abc import Callable

import torch

from horovod.common._native import Op


class Pending:
    """An operation, and the function that finishes its outputs. Both are dropped once done."""

    def __init__(self, op: Op, finish: Callable[[Op], object] | None) -> None:
        self._op: Op | None = op
        self._finish = finish
        # The mode belongs to a thread, and another thread may be the one that runs `finish`.
        self._in_inference = torch.is_inference_mode_enabled()
        self.blocked_thread: int | None = None  # Set if the call was made without async_op.
        self._lock = threading.Lock()

    @property
    def done(self) -> bool:
        return self._op is None

    def poll(self) -> bool:
        op = self._op
        return op is None or op.poll()

    def wait(self) -> None:
        if (op := self._op) is None:
            return
        op.wait()
        with self._lock:
            if self._finish is not None:
                with torch.inference_mode(self._in_inference), torch.no_grad():
                    self._finish(op)
            self._op = self._finish = None
