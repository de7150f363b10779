"""Builds the fuzz targets of tests/fuzz with libFuzzer, ASan and UBSan, and runs each for a while.

The inputs that reached new code stay in .fuzz_cache, so each run goes on from the last.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from machines import ROOT

CORPORA = ROOT / ".fuzz_cache"
# Without the links, bazel-bin goes on naming the ordinary build.
BAZEL_FLAGS = ["--config=fuzz", "--symlink_prefix=/"]
LIMITS = ["-max_len=2048", "-timeout=20", "-malloc_limit_mb=256"]


def build() -> Path:
    if subprocess.run(["bazel", "build", *BAZEL_FLAGS, "//tests/fuzz:fuzzer"], cwd=ROOT).returncode:
        sys.exit("The build failed. It needs the [extended] packages of tools/debian-packages.txt.")
    info = ["bazel", "info", *BAZEL_FLAGS, "bazel-bin"]
    folder = subprocess.run(info, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return Path(folder.strip(), "tests/fuzz/fuzzer")


def fuzz(program: Path, name: str, seconds: int) -> bool:
    corpus = CORPORA / name
    corpus.mkdir(parents=True, exist_ok=True)
    command = [str(program), f"--target={name}"]
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-", *LIMITS]
    result = subprocess.run(
        [*command, str(corpus), *flags], capture_output=True, text=True, errors="replace"
    )
    # libFuzzer prints no "cov:" if the code is not instrumented.
    done = re.search(r"^#(\d+)\s+DONE\s+cov: (\d+)", result.stderr, re.MULTILINE)
    if done and not result.returncode:
        print(f"{name:<20}passed: {int(done[1]):,} inputs reached {done[2]} edges", flush=True)
        return True
    print(re.sub(r"(?m)^#\d+\t.*\n", "", result.stderr), file=sys.stderr)
    saved = re.search(r"Test unit written to (.+)", result.stderr)
    hint = f"repeat it with {' '.join(command)} {saved[1]}" if saved else "see the output above"
    print(f"{name:<20}FAILED: {hint}", flush=True)
    return False


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=20, help="for each target (default: 20)")
    parser.add_argument("names", nargs="*", metavar="NAME", help="targets to run (default: all)")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    program = build()
    known = subprocess.run([program], capture_output=True, text=True, check=True).stdout.split()
    if unknown := set(options.names) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    results = [fuzz(program, name, options.seconds) for name in options.names or known]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
