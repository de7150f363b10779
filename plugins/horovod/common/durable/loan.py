"""Keeps the training thread from overwriting a commit that another thread is reading."""

import contextlib
import enum
import threading
from collections.abc import Iterator

from horovod.common.exceptions import HorovodInternalError


class Write(enum.Enum):
    COMMIT = enum.auto()  # Saves new work.
    WHOLE = enum.auto()  # Saves all values, as sync() does, but nothing that the job lacked.
    PART = enum.auto()


class Loans:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers = 0
        self._writers = 0  # All on the training thread, where a save() calls its base class's.
        self._is_torn = False
        self.version = 0  # Counts the commits.

    @contextlib.contextmanager
    def overwriting(self, write: Write) -> Iterator[bool]:
        """Yields whether this is the outermost call."""
        with self._changed:
            self._changed.wait_for(lambda: self._readers == 0)
            self._writers += 1
        is_outermost = self._writers == 1
        try:
            yield is_outermost
        except BaseException as error:
            # A sync() saves only after its last collective.
            self._is_torn |= not isinstance(error, HorovodInternalError)
            raise
        else:
            self._is_torn &= not is_outermost or write is Write.PART
            self.version += is_outermost and write is Write.COMMIT
        finally:
            with self._changed:
                self._writers -= 1
                self._changed.notify_all()

    def borrow(self) -> bool:
        """Returns whether the commit is whole. Either way, any thread must then give it back."""
        with self._changed:
            self._changed.wait_for(lambda: self._writers == 0)
            self._readers += 1
            return not self._is_torn

    def give_back(self) -> None:
        with self._changed:
            self._readers -= 1
            self._changed.notify_all()
