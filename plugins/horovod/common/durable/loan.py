"""Keeps the training thread from overwriting a commit that another thread is reading."""

import contextlib
import threading
from collections.abc import Iterator


class Loans:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers = 0
        self._writers = 0  # All on the training thread, where a save() calls its base class's.
        self._is_torn = False
        self.version = 0  # Counts the saves.

    @contextlib.contextmanager
    def overwriting(self, is_new: bool) -> Iterator[bool]:
        """Yields whether this is the outermost call. What a sync() saves is not `is_new`."""
        with self._changed:
            self._changed.wait_for(lambda: self._readers == 0)
            self._writers += 1
        is_torn = True
        try:
            yield self._writers == 1
            is_torn = False
        finally:
            with self._changed:
                self._writers -= 1
                self._is_torn = is_torn
                self.version += is_new and self._writers == 0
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
