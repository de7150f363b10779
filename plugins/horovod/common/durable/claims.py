"""Which processes use a state folder. Each holds a lock on a file of its own while it lives."""

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from horovod.common.exceptions import HorovodStateError
from horovod.common.launchers import host_name

# The ranks of a job whose launcher was killed have 5 s to write their last commit.
_PATIENCE_SECONDS = 6


class Claim:
    """POSIX locks, because a forked loader does not inherit them, and NFS has them."""

    def __init__(self, folder: Path, job: str) -> None:
        self._claims, self._job = folder / "claims", quote(job, safe="")[:80]
        host = quote(host_name(), safe="")[:80]
        self.name = f"{self._job}@{host}@{os.getpid()}@{os.urandom(4).hex()}"
        self._claims.mkdir(parents=True, exist_ok=True)
        # It gets its name only once it is locked, or it could be taken for a dead process's.
        draft = self._claims / f".{self.name}"
        self._descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            draft.rename(self._claims / self.name)
        except OSError as error:
            draft.unlink()
            raise OSError(error.errno, f"can't lock a file there: {error.strerror}") from None

    def sees(self, name: str) -> bool:
        """Whether the process with that claim has the same folder, and not only the same path."""
        return (self._claims / name).exists()

    def share_of(self, name: str) -> Path:
        """The folder in which that process leaves its share of a commit."""
        return self._claims / f"{name}.share"

    def release(self) -> None:
        self._remove(self.name)

    def refuse_rivals(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while rival := next(self.clear_away_dead(), None):
            if time.monotonic() > deadline:
                job, host, pid, _ = map(unquote, rival.split("@"))
                raise HorovodStateError(
                    f"the state folder {self._claims.parent} is in use by job {job}, whose process "
                    f"{pid} on host {host} still runs: end that job, or use another folder"
                )
            time.sleep(0.05)

    def clear_away_dead(self) -> Iterator[str]:
        """Removes the files of processes that have ended, and yields other jobs' live claims."""
        for name in sorted(os.listdir(self._claims)):
            is_claim = name.count("@") == 3 and name[0] != "." and not name.endswith(".share")
            # Closing any descriptor of this process's own file would drop its lock.
            if not is_claim or name == self.name:
                continue
            if not self._is_held(name):
                self._remove(name)
            elif name.partition("@")[0] != self._job:
                yield name

    def _is_held(self, name: str) -> bool:
        try:
            with open(self._claims / name, "rb") as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return True
            raise
        return False

    def _remove(self, name: str) -> None:
        shutil.rmtree(self.share_of(name), ignore_errors=True)
        with contextlib.suppress(OSError):
            (self._claims / name).unlink()
