"""Runs a function under hvdrun, which carries it to the ranks and their results back."""

import base64
import collections
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from horovod.runner import task

PROGRAMS = Path(__file__).resolve().parent.parent / "bin"


class Cause(NamedTuple):
    """The first cause of a job's failure. proto/failure.cc lists the kinds."""

    kind: str = "other"
    hosts: Sequence[str] = ()
    ranks: Sequence[int] = ()
    details: str = ""


class JobFailed(Exception):
    """Its text is hvdrun's report, and `cause` is for programs."""

    def __init__(self, report: str = "", cause: Cause | None = None) -> None:
        super().__init__(report)
        self.cause = cause or Cause()


def text_of(field: str) -> str:
    """Decodes a `bytes` field of proto/driver.proto from its form in JSON."""
    return base64.b64decode(field).decode(errors="replace")


def check_outcome(outcome: Mapping[str, Any]) -> None:
    """Raises ValueError or JobFailed, unless the JobOutcome says that the job has succeeded."""
    report = text_of(outcome["report"])
    if outcome["result"] == "MISUSED":
        raise ValueError(report)
    if cause := outcome.get("cause"):
        hosts = [*map(text_of, cause["hosts"])]
        raise JobFailed(
            report, Cause(cause["kind"], hosts, cause["ranks"], text_of(cause["details"]))
        )
    if outcome["result"] != "SUCCEEDED":
        raise JobFailed(report)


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
    with tempfile.TemporaryFile() as outcome:
        with subprocess.Popen(
            [PROGRAMS / "hvdrun", *words],
            env=os.environ | {"HVD_OUTCOME_FD": str(outcome.fileno())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if quiet else None,
            stderr=subprocess.DEVNULL if quiet else subprocess.PIPE,
            pass_fds=[descriptor, outcome.fileno()],
        ) as hvdrun:
            try:
                if hvdrun.stderr:
                    _copy_to_stderr(hvdrun.stderr)
                hvdrun.wait()
            except BaseException:
                hvdrun.terminate()
                raise
        outcome.seek(0)
        line = outcome.readline()
    if not line.endswith(b"\n"):
        code = hvdrun.returncode
        end = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        raise JobFailed(f"hvdrun {end} before it could report")
    check_outcome(json.loads(line))


def _copy_to_stderr(pipe: IO[bytes]) -> None:
    """Goes through sys.stderr, which in a notebook is not descriptor 2."""
    # Newlines stay untranslated, so that progress bars keep their carriage returns.
    with open(pipe.fileno(), errors="replace", newline="", closefd=False) as lines:
        for line in lines:
            sys.stderr.write(line)


def _read_results(exchange: IO[bytes]) -> list[Any]:
    pieces = collections.defaultdict(list)
    while header := exchange.readline():
        worker, length = map(int, header.split())
        pieces[worker].append(exchange.read(length))
    ranked = dict(filter(None, (task.unpack(b"".join(each)) for each in pieces.values())))
    # A rank that called exit() has no result, and must not shift the others'.
    return [ranked.get(rank) for rank in range(max(ranked, default=-1) + 1)]
