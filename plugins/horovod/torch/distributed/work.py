"""What torch.distributed's asynchronous calls return."""

import datetime
import inspect
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from horovod.common._native import Op
from horovod.common.runtime import runtime

_Class = TypeVar("_Class", bound=type)


def never_compiled(cls: _Class) -> _Class:
    """Keeps torch.compile out of the methods, as it stays out of a back end written in C++."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if name in vars(cls) and name != "__init__":
            setattr(cls, name, torch._disable_dynamo(method))
    return cls


class Pending:
    """An operation and what remains to be done after it. Once that is done, it holds no tensor."""

    def __init__(self, op: Op, finish: Callable[[Op], object] | None) -> None:
        self._op: Op | None = op
        self._finish = finish
        self._in_inference = torch.is_inference_mode_enabled()  # Another thread may finish it.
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


class _Completer:
    """Completes futures in order. DDP waits for them in C++, where none of our code runs."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def add(self, complete: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            complete()  # A future's callback may go on to wait for this one.
            return
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="hvd-futures", daemon=True)
                self._thread.start()
            self._queue.put(complete)

    def stop(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends would abort the process."""
        with self._lock:
            if self._thread is not None:
                self._queue.put(None)
                self._thread.join()
                self._thread = None

    def _run(self) -> None:
        while complete := self._queue.get():
            complete()
            del complete  # It holds tensors.


completer = _Completer()
runtime.after_stop.append(completer.stop)


@never_compiled
class Work(dist.Work):
    def __init__(self, pending: Pending, outputs: list[Tensor], source: int | None = None) -> None:
        super().__init__()
        self._pending, self._outputs, self._source = pending, outputs, source
        self._future: Any = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self._pending.poll():
                if time.monotonic() > deadline:
                    raise RuntimeError(f"the collective has not finished within {timeout}")
                time.sleep(0.001)
        self._pending.wait()
        return True

    def is_completed(self) -> bool:
        return self._pending.poll() and self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int | None:
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is not None:
            return self._future
        pending, outputs = self._pending, self._outputs
        done = torch.futures.Future(devices=list({t.device for t in outputs if t.is_cuda}))

        def complete() -> None:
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
