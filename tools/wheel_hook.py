"""Adds the native files, the commands and third parties' licences to hatchling's wheel."""

import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parent))
import stage  # noqa: E402

COMMAND = "//tools:command"
# Compiled in from headers, so no link command names them.
HEADER_ONLY_PACKAGES = {"libfmt-dev", "libspdlog-dev", "nlohmann-json3-dev"}
# The first manylinux whose libstdc++ is as new as GCC 12's.
OLDEST_GLIBC_MINOR = 35


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def platform_tag(binaries: Iterable[Path]) -> str:
    minors = re.findall(r"GLIBC_2\.(\d+)", output("objdump", "-p", *binaries))
    return f"manylinux_2_{max(OLDEST_GLIBC_MINOR, *map(int, minors))}_{platform.machine()}"


def third_party_packages(sources: Iterable[Path]) -> set[str]:
    """The Debian packages that own the bundled and the statically linked libraries."""
    libraries = set()
    for source in sources:
        if source.is_relative_to(stage.BAZEL_BIN):
            link_command = Path(f"{source}-2.params").read_text()
            libraries.update(re.findall(r"-l:(lib[\w+.-]+\.a)", link_command))
        else:
            libraries.add(source.resolve().name)
    owners = output("dpkg-query", "--search", *(f"*/{name}" for name in libraries))
    return {line.partition(":")[0] for line in owners.splitlines()} | HEADER_ONLY_PACKAGES


class NativeFilesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._first_build_here = not os.path.lexists(stage.BAZEL_BIN)
        staged = stage.stage(COMMAND)
        if version == "editable":
            self._first_build_here = False
            return
        binaries = {path: source for path, source in staged.items() if stage.is_binary(source)}
        for path, source in staged.items():
            file = stage.PACKAGE / path
            included = self._stripped(source, path.name) if path in binaries else str(file)
            build_data["force_include"][included] = f"horovod/{path}"
        for command in stage.commands(staged):
            copy = self._stripped(stage.output_of(COMMAND), f"{command}.command")
            build_data["shared_scripts"][copy] = command
        for package in third_party_packages(binaries.values()):
            notice = Path(self._scratch.name, package)
            notice.write_bytes(Path("/usr/share/doc", package, "copyright").read_bytes())
            build_data["extra_metadata"][str(notice)] = f"third-party/{package}"
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{platform_tag(binaries.values())}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
        if self._first_build_here:
            # pip builds in a clone that it then deletes, which would strand Bazel's server and
            # outputs. The disk cache keeps the work.
            subprocess.run(["bazel", "clean", "--expunge"], cwd=stage.ROOT, check=True)

    def _stripped(self, binary: Path, name: str) -> str:
        copy = Path(self._scratch.name, name)
        stage.copy_binary(binary, copy, strip=True)
        return str(copy)
