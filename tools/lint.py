"""Runs the linters: all, or those named."""

import argparse
import subprocess
import sys

from machines import ROOT

PYTHON = [sys.executable, "-m"]


def files(*patterns: str) -> list[str]:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z", *patterns]
    names = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return [name for name in names.split("\0") if (ROOT / name).is_file()]


def linters(fix: bool = False) -> dict[str, list[str]]:
    native = files("*.c", "*.cc", "*.cu", "*.cuh", "*.h", "*.hpp")
    rewriting = {
        "clang-format": ["clang-format", *(["-i"] if fix else ["--dry-run", "-Werror"]), *native],
        "ruff-format": [*PYTHON, "ruff", "format", "--quiet", *([] if fix else ["--diff"])],
        "ruff": [*PYTHON, "ruff", "check", "--quiet", *(["--fix"] if fix else [])],
    }
    checking = {
        "shellcheck": ["shellcheck", "dev", ".ci/run", *files("*.sh")],
        "mypy": [*PYTHON, "mypy", "--no-error-summary"],
        "clang-tidy": [sys.executable, "tools/tidy.py"],
    }
    return rewriting if fix else rewriting | checking


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev lint", description=__doc__)
    parser.add_argument("--fix", action="store_true", help="reformat, and mend what ruff can")
    parser.add_argument("names", nargs="*", metavar="LINTER", help=", ".join(linters()))
    options = parser.parse_args()
    commands = linters(options.fix)
    if unknown := set(options.names) - set(commands):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(commands)}")
    names = options.names or commands
    if failed := [name for name in names if subprocess.run(commands[name], cwd=ROOT).returncode]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
