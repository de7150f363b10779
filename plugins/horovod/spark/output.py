"""Brings the ranks' output to the driver as it appears. A task must prove that it has the key."""

import contextlib
import secrets
import socketserver
import threading
import time
from collections.abc import Sequence
from multiprocessing import AuthenticationError
from typing import IO, Any, NamedTuple, cast

from horovod.runner.rendezvous import is_loopback
from horovod.spark import channel

STDOUT, STDERR, EXIT = range(3)


class Failure(NamedTuple):
    was_told_of_end: bool
    description: str
    is_own_error: bool  # It has exited by itself, as after an exception, and was not killed.


class OutputServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 4096

    def __init__(
        self,
        address: str,
        streams: Sequence[IO[str]],
        timestamps: bool,
        credentials: bytes | None = None,
    ) -> None:
        """With the job's `credentials`, tasks connect with TLS."""
        super().__init__(
            (address if is_loopback(address) else "", 0), socketserver.BaseRequestHandler
        )
        self._streams, self._timestamps = streams, timestamps
        self._lock = threading.Lock()
        key = credentials or secrets.token_bytes(32)
        self.access = channel.Access((address, self.server_address[1]), key, bool(credentials))
        self.started = threading.Event()
        self._failures: list[Failure] = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_: Any) -> None:
        self.shutdown()
        self.server_close()

    @property
    def failure(self) -> str:
        """The likeliest cause. A rank that only heard of another's failure may exit first."""
        first = min(self._failures, key=lambda failure: failure.was_told_of_end, default=None)
        return first.description if first else ""

    def finish_request(self, request: Any, client_address: Any) -> None:
        with (
            contextlib.suppress(EOFError, OSError, AuthenticationError),
            channel.accept(request, self.access) as task,
        ):
            self.started.set()
            self.serve(task)

    def serve(self, task: channel.Channel) -> None:
        self.relay(task)

    def relay(self, task: channel.Channel) -> Failure | None:
        """Returns when the task's rank has exited."""
        while True:
            rank, kind, content = task.recv()
            if kind == EXIT:
                self._failures += [content] if content else []
                task.send(None)
                return cast(Failure | None, content)
            self._write(rank, kind, content)

    def _write(self, rank: int, kind: int, line: str) -> None:
        stamp = time.asctime() if self._timestamps else ""
        with self._lock:
            self._streams[kind].write(f"{stamp}[{rank}]<{('stdout', 'stderr')[kind]}>:{line}")
            self._streams[kind].flush()
