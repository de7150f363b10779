"""The threads that complete futures. DDP waits for futures in C++, where none of our code runs."""

import queue
import threading
from collections.abc import Callable

from horovod.common.runtime import runtime
from horovod.torch.distributed.ordering import in_callback

_Task = Callable[[], None]


class _Completer:
    """One thread, the leader, takes the futures in order, and so runs their callbacks.

    A callback that calls a collective waits for the same callback on the other ranks, which may
    reach their callbacks in another order. So no future may queue up behind such a callback.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._leader: threading.Thread | None = None
        self._retired = threading.Event()  # Tells the leader to end after its present future.
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def add(self, complete: _Task) -> None:
        if threading.current_thread() in self._threads:
            complete()  # The callback that made this future may go on to wait for it.
            return
        with self._lock:
            if in_callback():
                self._start(complete)
                return
            if self._leader is None:
                self._appoint_leader(queue.SimpleQueue())
            self._queue.put(complete)

    def step_aside(self) -> None:
        """If this thread is the leader, leaves the remaining futures to a new one."""
        with self._lock:
            if threading.current_thread() is self._leader:
                self._retired.set()
                self._appoint_leader(self._queue)

    def stop(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends would abort the process."""
        with self._lock:
            self._queue.put(None)
            self._leader, threads = None, self._threads
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join()

    def _start(self, run: _Task) -> threading.Thread:
        thread = threading.Thread(target=run, name="hvd-futures", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return thread

    def _appoint_leader(self, tasks: "queue.SimpleQueue[_Task | None]") -> None:
        retired = threading.Event()

        def lead() -> None:
            while not retired.is_set() and (complete := tasks.get()):
                complete()
                del complete  # Or its tensors would live until the next future comes.

        self._queue, self._retired, self._leader = tasks, retired, self._start(lead)


completer = _Completer()
runtime.after_stop.append(completer.stop)
