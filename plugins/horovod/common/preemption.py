"""A machine that shuts down sends SIGTERM to all its processes, not only to hvdrun's supervisor."""

import contextlib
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
