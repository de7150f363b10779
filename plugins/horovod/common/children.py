"""Keeps the children of a rank from joining the job in that rank's place.

A child inherits the launcher's variables, and a spawned loader worker even runs the script's
init() again. So a rank that has joined publishes a Notice, in two places:

- In its environment. This copy reaches orphans and outlives the rank, but is as old as the child.
- In a memfd, which descendants read through /proc. This copy follows an elastic job's changes, and
  reaches children that were given an environment from before init().
"""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from horovod.common import launchers

_VARIABLE = "HVD_PARENT_RANK"
_MEMFD = "hvd-parent-rank"
_NOTICE_BYTES = 4096
_MFD_CLOEXEC = 1


class Notice(NamedTuple):
    """Says that the process `pid` is the rank that the variables in `launch` describe."""

    pid: int
    launch: dict[str, str]
    topology: list[int]
    has_left: bool = False


def _variables(launcher: launchers.Launcher) -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in (*launcher.required, *launcher.job)}


class Publisher:
    """Publishes this process's notice."""

    def __init__(self) -> None:
        self._notice: Notice | None = None
        self._memfd = -1

    def announce_join(self, topology: tuple[int, ...]) -> None:
        launcher = next(iter(launchers.present()), None)
        if launcher is None or (launcher.size and os.environ.get(launcher.size) == "1"):
            return  # A child's init() would start a separate job, which harms nobody.
        if self._notice is None or self._notice.pid != os.getpid():
            # os.memfd_create() is missing from Pythons that were built for an old glibc.
            self._memfd = ctypes.CDLL(None).memfd_create(_MEMFD.encode(), _MFD_CLOEXEC)
        self._publish(Notice(os.getpid(), _variables(launcher), list(topology)))

    def announce_leave(self) -> None:
        if self._notice and self._notice.pid == os.getpid():
            self._publish(self._notice._replace(has_left=True))

    def _publish(self, notice: Notice) -> None:
        self._notice = notice
        os.environ[_VARIABLE] = text = json.dumps(notice)
        with contextlib.suppress(OSError):  # As under `ulimit -f`. The variable still serves.
            os.pwrite(self._memfd, text.ljust(_NOTICE_BYTES).encode(), 0)


def ancestors() -> Iterator[int]:
    """The ids of this process's parent, grandparent and so on."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 0:
            yield pid
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _parse(text: str) -> Notice | None:
    try:
        return Notice(*json.loads(text))
    except (ValueError, TypeError):
        return None


def _read_memfd(pid: int) -> Notice | None:
    with contextlib.suppress(OSError):  # The process has ended, or is another user's.
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):  # The descriptor was closed meanwhile.
                if os.readlink(descriptor).startswith(f"/memfd:{_MEMFD} "):
                    notice = _parse(descriptor.read_text())
                    if notice and notice.pid == pid:
                        return notice
    return None


def latest(notice: Notice) -> Notice:
    """The same rank's present notice, if that can still be read."""
    return _read_memfd(notice.pid) or notice


def _is_same_launch(notice: Notice) -> bool:
    """Whether init() would claim the place of the rank that wrote `notice`."""
    for launcher in launchers.present():
        if _variables(launcher) == notice.launch:
            return True
        # Under mpirun or srun, programs often set torchrun's variables themselves, after init().
        imitated = (
            launcher is launchers.TORCHRUN
            and "TORCHELASTIC_RUN_ID" not in os.environ
            and [os.environ["RANK"], os.environ["WORLD_SIZE"]] == [*map(str, notice.topology[:2])]
        )
        if not imitated:
            break
    return False


def _is_importing_parents_script() -> bool:
    """Whether multiprocessing is importing `__main__` for a spawned child or a fork server."""
    process = sys.modules.get("multiprocessing.process")
    return bool(process and getattr(process.current_process(), "_inheriting", False))


def _notices() -> Iterator[Notice | None]:
    yield _parse(os.environ.get(_VARIABLE, ""))
    yield from map(_read_memfd, ancestors())


def find_parent_rank() -> Notice | None:
    """The notice of the rank whose child this process is. None if this process may join."""
    if not launchers.present():
        return None
    for notice in _notices():
        # A process that calls exec keeps its id and its environment, and is still the rank.
        if not notice or notice.pid == os.getpid() or not _is_same_launch(notice):
            continue
        # After shutdown(), a rank may hand its place to a program that it starts.
        if not notice.has_left or _is_importing_parents_script():
            return latest(notice)
    return None
