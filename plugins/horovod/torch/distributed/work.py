"""What torch.distributed's calls return."""

import datetime
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from horovod.torch.compiler import never_compiled
from horovod.torch.distributed.completer import completer
from horovod.torch.distributed.pending import Pending
from horovod.torch.streams import note_use


@never_compiled
class _Finished(dist.Work):
    """What a blocking call returns once it has nothing left to do. All such calls share one."""

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> NoReturn:
        raise ValueError("a blocking call has only its output tensors: for more, set opts.asyncOp")

    get_future = result


FINISHED = _Finished()


@never_compiled
class Work(dist.Work):
    _future: Any = None

    def __init__(self, pending: Pending, outputs: list[Tensor]) -> None:
        super().__init__()
        self.pending, self._outputs = pending, outputs
        pending.guard(outputs)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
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
