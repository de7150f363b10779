"""Runs the linters and the tests of one tier, and ends with their total.

pytest spends much of its time waiting, so it runs two files at once, and the builds and linters
fill the gaps at a low priority.
"""

import argparse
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
from machines import ROOT

NICE = ["nice", "-n", "10"]

# For --quick: the files that cover the most for their time.
QUICK_TESTS = [
    "tests/client/test_conformance.py",
    "tests/daemon",
    "tests/launcher/test_hvdrun.py",
    "tests/torch/test_torch_collectives.py",
    "tests/torch/test_torch_training.py",
]
SLOW_LINTERS = {"clang-tidy"}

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


def pytest(arguments: list[str]) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-ra", "--durations=25", f"--junitxml={report}"]
        # The cases of a table share one job, so a file stays with one worker.
        command += ["--numprocesses=2", "--dist=loadfile", *arguments]
        return run("pytest", command, lambda _: count_junit(report), live=True)


def count_one(_: str) -> Tally:
    return Tally(passed=1)


def other_steps(quick: bool, extended: bool) -> list[Step]:
    """All but pytest."""
    # Compilers inherit the priority of Bazel's server, so a new one must start under nice.
    subprocess.run(["bazel", "shutdown"], cwd=ROOT)
    # --symlink_prefix keeps bazel-bin on the ordinary build, which pytest may be reading.
    test = [*NICE, "bazel", "test", "--keep_going", "--test_output=all", "--symlink_prefix=/"]
    steps = [run("Catch2", [*test, "//..."], count_catch)]
    if not quick:
        # The in-process job reaches most of the code that the other sanitized tests do. The GPU's
        # kernels are the exception.
        sanitized = [*test, "//tests/..." if extended else "//tests/in_process/..."]
        with_kernels = [*sanitized, "//tests/backends/cuda:all"]
        steps.append(run("Catch2 under ASan", [*with_kernels, "--config=asan"], count_catch))
        steps.append(run("Catch2 under TSan", [*sanitized, "--config=tsan"], count_catch))
    for name, command in lint.linters().items():
        if not (quick and name in SLOW_LINTERS):
            steps.append(run(name, [*NICE, *command], count_one))
    if extended:
        steps.append(run("libFuzzer", [*NICE, sys.executable, "tools/fuzz.py"], count_one))
    return steps


def summary(tally: Tally) -> str:
    skipped = f", {tally['skipped']} skipped" if tally["skipped"] else ""
    return f"{tally['passed']} passed, {tally['failed']} failed{skipped}"


def main() -> bool:
    parser = argparse.ArgumentParser(prog="./dev test", description=__doc__)
    tiers = parser.add_mutually_exclusive_group()
    tiers.add_argument("--quick", action="store_true")
    tiers.add_argument("--extended", action="store_true")
    tier = parser.parse_args()
    with ThreadPoolExecutor() as pool:
        others = pool.submit(other_steps, tier.quick, tier.extended)
        selection = QUICK_TESTS if tier.quick else ["--extended"] if tier.extended else []
        steps = [pytest(selection), *others.result()]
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
