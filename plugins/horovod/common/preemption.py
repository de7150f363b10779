"""A machine that shuts down sends SIGTERM to all its processes, not only to hvdrun's supervisor."""

import contextlib
import os
from pathlib import Path

from horovod.common import _native

_SUPERVISOR_FLAG = b"--supervise"


def _find_supervisor() -> int | None:
    """It is the parent, unless a script or another program stands between."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 0:
            if Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:2] == [_SUPERVISOR_FLAG]:
                return pid
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def leave_on_sigterm() -> None:
    """Makes SIGTERM take this host out of an elastic job at the next commit."""
    if supervisor := _find_supervisor():
        _native.forward_sigterm(supervisor)
