"""Runs a function under hvdrun, which carries it to the ranks and their results back."""

import collections
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from horovod.runner import task

PROGRAMS = Path(__file__).resolve().parent.parent / "bin"
_MISUSED = 2
_REPORT_LINES = 200


class JobFailed(Exception):
    """Its text is hvdrun's report."""


def launch(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any] | None,
    flags: Sequence[str],
    executable: str | None = None,
    quiet: bool = False,
) -> list[Any]:
    with tempfile.TemporaryFile() as exchange:
        start = exchange.write(task.pack(func, args, kwargs))
        exchange.flush()
        descriptor = exchange.fileno()
        _run_hvdrun(
            [f"--exchange-fd={descriptor}", *flags, *task.command(executable)], descriptor, quiet
        )
        exchange.seek(start)
        return _read_results(exchange)


def _run_hvdrun(words: list[str], descriptor: int, quiet: bool) -> None:
    tail: collections.deque[str] = collections.deque(maxlen=_REPORT_LINES)
    with subprocess.Popen(
        [PROGRAMS / "hvdrun", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL if quiet else None,
        stderr=subprocess.PIPE,
        pass_fds=[descriptor],
    ) as hvdrun:
        try:
            # Untranslated, so that progress bars keep their carriage returns.
            assert hvdrun.stderr
            with open(hvdrun.stderr.fileno(), errors="replace", newline="", closefd=False) as lines:
                for line in lines:
                    tail.append(line)
                    if not quiet:
                        sys.stderr.write(line)
        except BaseException:
            hvdrun.terminate()
            raise
    report = ("\n" + "".join(tail)).rpartition("\nhvdrun: ")[2].strip()
    if hvdrun.returncode == _MISUSED:
        raise ValueError(report.removesuffix("\nSee hvdrun --help."))
    if hvdrun.returncode:
        raise JobFailed(report.removeprefix("the job failed: "))


def _read_results(exchange: IO[bytes]) -> list[Any]:
    pieces = collections.defaultdict(list)
    while header := exchange.readline():
        worker, length = map(int, header.split())
        pieces[worker].append(exchange.read(length))
    ranked = dict(filter(None, (task.unpack(b"".join(each)) for each in pieces.values())))
    # A rank that called exit() has no result, and must not shift the others'.
    return [ranked.get(rank) for rank in range(max(ranked, default=-1) + 1)]
