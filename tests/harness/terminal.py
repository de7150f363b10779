"""A command in a terminal, and what a user would see there."""

import contextlib
import fcntl
import os
import struct
import termios

import pyte

from harness.job import Job, wait_until


class Terminal(contextlib.AbstractContextManager):
    def __init__(self, command, *, rows=30, columns=100, redirection="", env=None, **options):
        self._master, self._slave = os.openpty()
        os.set_blocking(self._master, False)
        self.screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)
        self.resize(rows, columns)
        shell = [
            "setsid",
            "--ctty",
            "--wait",
            "sh",
            "-c",
            f'exec >&0 2>&0; exec "$@" {redirection}',
        ]
        env = {"TERM": "xterm", **(env or {})}
        self.job = Job([*shell, "sh", *command], stdin=self._slave, env=env, **options)

    def __exit__(self, *_):
        self.job.close()
        os.close(self._master)
        os.close(self._slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self.screen.resize(rows, columns)

    def type(self, text):
        os.write(self._master, text.encode())

    def lines(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._stream.feed(os.read(self._master, 1 << 16))
        return [line.rstrip() for line in self.screen.display if line.strip()]

    def wait_for(self, text, count=1):
        """Returns the lines as they were when they showed the text."""

        def showing():
            lines = self.lines()
            return "\n".join(lines).count(text) >= count and lines

        try:
            return wait_until(showing, text, 60)
        except AssertionError as error:
            raise AssertionError("\n".join([str(error), *self.lines()])) from None
