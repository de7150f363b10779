"""A machine that shuts down sends SIGTERM to all its processes, not only to hvdrun's supervisor."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from horovod.common import _native
from horovod.common.children import ancestors

_SUPERVISOR_FLAG = b"--supervise"


def _find_supervisor() -> int | None:
    """The supervisor is this rank's parent, or a further ancestor if a wrapper started the rank."""
    with contextlib.suppress(OSError):
        for pid in ancestors():
            if Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:2] == [_SUPERVISOR_FLAG]:
                return pid
    return None


def leave_on_sigterm() -> None:
    """Makes SIGTERM take this host out of an elastic job at the next commit."""
    if supervisor := _find_supervisor():
        _native.forward_sigterm(supervisor)


class _LastWishes:
    """Has a thread, since the main one may be inside a graph or wait for a rank that is gone."""

    def __init__(self) -> None:
        self._wishes: list[Callable[[bool], None]] = []
        self.was_signalled = False

    def add(self, wish: Callable[[bool], None]) -> None:
        """After SIGTERM, `wish` is called with whether the process ends as soon as it returns."""
        self._wishes.append(wish)
        if len(self._wishes) == 1:
            reader, writer = os.pipe()
            threading.Thread(
                target=self._serve, args=[reader], name="hvd-sigterm", daemon=True
            ).start()
            _native.announce_sigterm(writer)

    def _serve(self, reader: int) -> None:
        while word := os.read(reader, 1):
            self.was_signalled, ends = True, word == b"T"
            try:
                for wish in self._wishes:
                    wish(ends)
            finally:
                if ends:
                    _native.die_of_sigterm()


last_wishes = _LastWishes()
