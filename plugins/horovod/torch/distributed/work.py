"""What torch.distributed's calls return."""

import datetime
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from horovod.torch.compiler import never_compiled
from horovod.torch.distributed.completer import completer
from horovod.torch.distributed.pending import Pending
from horovod.torch.streams import note_use

# The works that C++ has yet to wait for, where it does not keep them alive. See old_pytorch.py.
unclaimed: dict[int, "Work"] = {}
_PYTORCHS_FUNCTIONS = vars(dist.distributed_c10d)


@never_compiled
class _Finished(dist.Work):
    """What a blocking call returns once it has nothing left to do."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self._outputs)
        return future


_ONLY_WAITED_FOR = _Finished([])


def finished(output: Tensor) -> dist.Work:
    """For a group's method. PyTorch's own functions only wait, so they are spared a new Work."""
    caller = sys._getframe(1).f_back
    is_pytorchs = caller and caller.f_globals is _PYTORCHS_FUNCTIONS
    return _ONLY_WAITED_FOR if is_pytorchs else _Finished([output])


@never_compiled
class Work(dist.Work):
    _future: Any = None
    claims_left = 1

    def __init__(self, pending: Pending, outputs: list[Tensor]) -> None:
        super().__init__()
        self.pending, self._outputs = pending, outputs
        pending.guard(outputs)

    def _claim(self) -> None:
        self.claims_left -= 1
        if self.claims_left <= 0:
            unclaimed.pop(id(self), None)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if unclaimed:
            self._claim()
        if timeout:
            self.pending.wait_within(timeout.total_seconds())
        else:
            self.pending.wait()
        if self._outputs and self._outputs[0].is_sparse:
            note_use(self._outputs[0])  # Its new parts may have been allocated on another stream.
        return True

    def is_completed(self) -> bool:
        return self.pending.is_complete()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        if unclaimed:
            self._claim()
        if self._future is not None:
            return self._future
        pending, outputs = self.pending, self._outputs
        done = torch.futures.Future(devices=list({t.device for t in outputs if t.is_cuda}))

        def complete() -> None:
            # The future records an event on the current stream, for those who wait for it.
            with pending.aside():
                try:
                    pending.wait()
                except Exception as error:
                    done.set_exception(error)
                else:
                    done.set_result(outputs)

        # C++ sees an exception only in a future whose callback has raised it.
        self._future = done.then(lambda finished: finished.value())
        completer.add(complete)
        return self._future
