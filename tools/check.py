"""Runs every linter and test, and ends with their total.

pytest spends much of its time waiting, so it runs two files at once, and the rest fills the gaps at
a low priority.
"""

import collections
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import lint
from stage import ROOT

NICE = ["nice", "-n", "10"]

Tally = collections.Counter[str]


class Step(NamedTuple):
    name: str
    seconds: float
    tally: Tally
    log: str


def run(name: str, command: list[str], count: Callable[[str], Tally], live: bool = False) -> Step:
    started = time.monotonic()
    capture = None if live else subprocess.PIPE
    result = subprocess.run(
        command, cwd=ROOT, stdout=capture, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    log = result.stdout or ""
    tally = count(log)
    if result.returncode and not tally["failed"]:
        tally = tally + Tally(failed=1) if tally.total() > 1 else Tally(failed=1)
    return Step(name, time.monotonic() - started, tally, log if tally["failed"] else "")


def count_catch(log: str) -> Tally:
    tally = Tally(passed=sum(map(int, re.findall(r"All tests passed .* in (\d+) test case", log))))
    for line in re.findall(r"^test cases:.*", log, re.MULTILINE):
        tally.update({kind: int(n) for n, kind in re.findall(r"(\d+) (passed|failed)", line)})
    return tally


def count_junit(report: Path) -> Tally:
    kinds = {"failure": "failed", "error": "failed", "skipped": "skipped"}
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
    return Tally(next((kinds[x.tag] for x in case if x.tag in kinds), "passed") for case in cases)


def pytest() -> Step:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-ra", "--durations=25", f"--junitxml={report}"]
        # The cases of a table share one job, so a file stays with one worker.
        command += ["--numprocesses=2", "--dist=loadfile"]
        return run("pytest", command, lambda _: count_junit(report), live=True)


def catch_and_linters() -> list[Step]:
    subprocess.run(["bazel", "shutdown"], cwd=ROOT)  # Its compilers have the server's priority.
    # Without the links, bazel-bin goes on naming the ordinary build, which pytest may be reading.
    test = [*NICE, "bazel", "test", "--keep_going", "--test_output=all", "--symlink_prefix=/"]
    sanitized = [*test, "--build_tests_only", "--test_tag_filters=sanitize", "//tests/..."]
    return [
        run("Catch2", [*test, "//..."], count_catch),
        run("Catch2 under ASan", [*sanitized, "--config=asan"], count_catch),
        run("Catch2 under TSan", [*sanitized, "--config=tsan"], count_catch),
        *(
            run(name, [*NICE, *command], lambda _: Tally(passed=1))
            for name, command in lint.linters().items()
        ),
    ]


def summary(tally: Tally) -> str:
    skipped = f", {tally['skipped']} skipped" if tally["skipped"] else ""
    return f"{tally['passed']} passed, {tally['failed']} failed{skipped}"


def main() -> bool:
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(catch_and_linters)
        steps = [pytest(), *beside.result()]
    for step in steps:
        if step.log:
            print(f"\n===== {step.name} =====\n{step.log}")
    for step in steps:
        print(f"{step.name:<20}{step.seconds:6.0f} s   {summary(step.tally)}")
    total = sum((step.tally for step in steps), Tally())
    print(f"{total['passed']} passed, {total['failed']} failed")
    return not total["failed"]


if __name__ == "__main__":
    sys.exit(not main())
