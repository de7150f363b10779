"""A command under watch: it has a time limit, and must leave nothing behind."""

import contextlib
import dataclasses
import os
import pickle
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import keeper

TESTS = Path(__file__).resolve().parent.parent
# Generous, because tests must pass on a loaded machine.
TIMEOUT = 120
EXIT_GRACE = 15


def wait_until(condition, what, timeout=TIMEOUT):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return value


def wait_until_stopped(pid):
    wait_until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text(), f"process {pid} to stop")


def command_line(pid):
    try:
        return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]
    except OSError:
        return []


def environment(changes=None):
    """This process's environment, set up for ranks. A change to None removes the variable."""
    env = dict(os.environ, OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1")
    env["HVD_NODE_SOCKET"] = "none"  # This machine's standing agent, if any, is not under test.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), env.get("PYTHONPATH")]))
    env.update(changes or {})
    return {name: str(value) for name, value in env.items() if value is not None}


@dataclasses.dataclass
class Result:
    returncode: int
    stdout: str
    stderr: str
    seconds: float
    values: list  # What a launched function returned, by first rank. Ranks that died are absent.

    @property
    def output(self):
        return self.stdout + self.stderr


class Job:
    """A running command. Use it in a `with` block, whose end kills whatever still runs."""

    def __init__(self, command, *, env=None, cwd=None, timeout=TIMEOUT, stdin=None, folder=None):
        self.command = [str(word) for word in command]
        self._folder = folder or tempfile.TemporaryDirectory(prefix="hvd-test-")
        self.folder = Path(self._folder.name)
        self._timeout = timeout
        self._started = time.monotonic()
        (self.folder / "tmp").mkdir()
        self._channel, theirs = socket.socketpair()
        with (
            theirs,
            open(self.folder / "stdout", "ab") as stdout,
            open(self.folder / "stderr", "ab") as stderr,
        ):
            self._keeper = subprocess.Popen(
                [sys.executable, "-IS", keeper.__file__, str(theirs.fileno()), *self.command],
                env=environment({"TMPDIR": self.folder / "tmp", **(env or {})}),
                cwd=cwd or self.folder,
                stdin=subprocess.DEVNULL if stdin is None else stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._reports = self._channel.makefile("rb", buffering=0)
        self.pid = self._next_report()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.kill()
        self._folder.cleanup()

    def kill(self):
        """Ends every process of the job."""
        self._reports.close()
        self._channel.close()
        self._keeper.wait()

    @property
    def stdout(self):
        return (self.folder / "stdout").read_bytes().decode(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_bytes().decode(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    def describe(self, problem):
        return f"{shlex.join(self.command)}\n{problem}\n{self.stdout[-6000:]}{self.stderr[-12000:]}"

    def pids(self, program=None):
        """The job's live processes, or those whose program has this name, such as "hvd-agent"."""
        lines = {pid: command_line(pid) for pid in keeper.descendants(self._keeper.pid)}
        return [
            pid for pid, line in lines.items() if line and program in (None, Path(line[0]).name)
        ]

    def wait_for_pids(self, program, count=1):
        """Waits for `count` processes of a program. A shell goes on before its children start."""
        wait_until(lambda: len(self.pids(program)) >= count, f"{count} of {program}")
        return self.pids(program)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait_for_output(self, pattern, count=1):
        """Waits for `count` matches of a regular expression. Returns them as re.findall does."""
        while True:
            over = self._keeper.poll() is not None or self._time_left() <= 0
            matches = re.findall(pattern, self.output, re.MULTILINE)
            if len(matches) >= count:
                return matches
            assert not over, self.describe(f"printed {pattern!r} {len(matches)} of {count} times")
            time.sleep(0.02)

    def wait(self, check=True):
        """Waits for the command and all that it started. With `check`, it must exit with 0."""
        returncode = self._next_report()
        seconds = time.monotonic() - self._started
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(EXIT_GRACE)
        left = [command_line(pid) for pid in self.pids()] + list(self.folder.glob("tmp/*hvd*"))
        assert not left, self.describe(f"left behind {left}")
        assert returncode == 0 or not check, self.describe(f"exited with {returncode}")
        files = sorted(self.folder.glob("*.value"), key=lambda path: int(path.stem))
        values = [pickle.loads(path.read_bytes()) for path in files]
        return Result(returncode, self.stdout, self.stderr, seconds, values)

    def _time_left(self):
        return self._started + self._timeout - time.monotonic()

    def _next_report(self):
        self._channel.settimeout(max(self._time_left(), 0.1))
        try:
            line = self._reports.readline()
        except TimeoutError:
            raise AssertionError(self.describe(f"still ran after {self._timeout} s")) from None
        assert line, self.describe("did not start")
        return int(line)


start_command = Job


def run_command(command, *, check=True, **options):
    with Job(command, **options) as job:
        return job.wait(check)
