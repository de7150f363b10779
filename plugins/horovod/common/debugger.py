"""breakpoint() under hvdrun: pdb on hvdrun's standard input. See launcher/supervisor/inputs.h."""

import os
import pdb
import socket
import sys
import threading
from typing import IO, Any, cast

_MAX_PACKET_BYTES = 192 << 10
# A step that takes longer may be waiting for a rank that is itself waiting for the console.
_STEP_SECONDS = 2


class _Console:
    """hvdrun's standard input, which the ranks take in turns."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._timer: threading.Timer | None = None
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._socket = self._timer = None

    def take(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._socket.settimeout(None)
            name, worker = os.environ["HVD_DEBUGGER"].split()
            self._socket.connect("\0" + name)
            self._ask(worker)

    def readline(self) -> str:
        return self._ask("?")

    def give_back(self) -> None:
        if self._socket:
            # A step may have forked a child that has it too.
            self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
        self._socket = None

    def give_back_soon(self) -> None:
        self._timer = threading.Timer(_STEP_SECONDS, self.give_back)
        self._timer.daemon = True
        self._timer.start()

    def _ask(self, question: str) -> str:
        assert self._socket
        self._socket.send(question.encode())
        return self._socket.recv(_MAX_PACKET_BYTES)[1:].decode(errors="replace")


class _Debugger(pdb.Pdb):
    def __init__(self) -> None:
        self._console = _Console()
        # pdb only reads lines from it.
        super().__init__(stdin=cast(IO[str], self._console), stdout=sys.stdout, nosigint=True)
        self._is_stepping = True

    def interaction(self, *args: Any) -> None:
        self._console.take()
        self._is_stepping = True
        try:
            super().interaction(*args)
        finally:
            self._console.give_back_soon() if self._is_stepping else self._console.give_back()

    def set_continue(self) -> None:
        self._is_stepping = False
        super().set_continue()


def set_trace(*, header: str | None = None) -> None:
    debugger = _Debugger()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))
