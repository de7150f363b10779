"""A group's `timeout`."""

import datetime
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch.distributed as dist

from horovod.common._native import Op
from horovod.common.runtime import runtime


def seconds_in(options: Any) -> float | None:
    """The timeout that one call's options ask for. PyTorch's value for none is negative."""
    timeout = getattr(options, "timeout", None)
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


class Timeout:
    """How long one group's calls may wait."""

    has_any_expired: ClassVar[bool] = False  # In this session, so some rank may never call again.

    def __init__(self, limit: datetime.timedelta, ranks: Sequence[int]) -> None:
        self.set(limit)
        # Why the group refuses calls. Its ranks no longer agree on which call is the next.
        self.refusal: str | None = None
        self._others = [rank for rank in ranks if rank != runtime.topology.rank]

    def set(self, limit: datetime.timedelta) -> None:
        self.seconds = limit.total_seconds() or math.inf  # In PyTorch, 0 is no limit.

    def describe(self, op: Op, seconds: float) -> str:
        """For an operation that has not finished in that time."""
        missing = op.missing_ranks()
        if not missing and len(self._others) == 1:
            missing = f"rank {self._others[0]}"
        return (
            f"Timed out after {seconds:g} s: rank {runtime.topology.rank} was waiting for "
            f"{missing or 'the other ranks'} in a call of torch.distributed."
        )

    def expire(self, op: Op, seconds: float) -> Exception | None:
        """Takes the operation's tensors back. Returns None if it has finished after all."""
        message = self.describe(op, seconds)
        if not op.abandon(message):
            return None
        Timeout.has_any_expired = True
        self.refusal = f"This process group is unusable since an earlier timeout. {message}"
        return dist.DistBackendError(f"{message} To allow more time, raise the group's timeout.")


runtime.after_stop.append(lambda: setattr(Timeout, "has_any_expired", False))
