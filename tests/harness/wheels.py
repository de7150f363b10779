"""The wheel, built as a release is: by ./dev wheel, in a new clone."""

import os
import subprocess
import sys
from pathlib import Path

from harness.job import TESTS

BUILD_TIMEOUT = 2400
UV = Path(sys.executable).with_name("uv")
TOOLKIT = Path(sys.prefix, "cuda")


def clone(folder):
    """Makes the working tree a new repository, with nothing built and a Bazel server of its own."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test", f"--git-dir={folder}/.git"]
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    for command in (["add", "--all"], ["commit", "--quiet", "--message=all"]):
        subprocess.run([*git, "--work-tree=.", *command], cwd=TESTS.parent, check=True)
    subprocess.run(["git", "reset", "--quiet", "--hard"], cwd=folder, check=True)
    return folder


def build(repository, *flags):
    if not flags and (given := os.environ.get("HVD_TEST_WHEEL")):
        return Path(given)
    if TOOLKIT.exists() and not (repository / ".venv").exists():  # Saves installing it again.
        (repository / ".venv").mkdir()
        (repository / ".venv/cuda").symlink_to(TOOLKIT)
    folder = repository / "dist" / "".join(flags)
    subprocess.run([repository / "dev", "wheel", *flags, folder], check=True, timeout=BUILD_TIMEOUT)
    (path,) = folder.glob("*.whl")
    return path


def unpack(wheel, folder, *flags, python="3.11"):
    """Installs it and what it needs into a folder. The commands are in bin."""
    command = [UV, "pip", "install", "-q", "--system-certs", f"--python-version={python}", *flags]
    subprocess.run([*command, "--link-mode=copy", "--target", folder, wheel], check=True)
