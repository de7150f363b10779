"""Adds the native files, the commands and third parties' licences to hatchling's wheel."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parent))
import machines  # noqa: E402
import old_systems  # noqa: E402
import stage  # noqa: E402

COMMAND = "//tools:command"
# Compiled in from headers, so no link command names them.
HEADER_ONLY_PACKAGES = {"libfmt-dev", "libspdlog-dev", "nlohmann-json3-dev"}
START_UP_FILE = {str(machines.ROOT / "plugins/hvd.pth"): "hvd.pth"}


def third_party_packages(machine: machines.Machine, sources: Iterable[Path]) -> set[str]:
    """The Debian packages that own the bundled and the statically linked libraries."""
    libraries = {"libstdc++.a"}  # In libhvd_compat.so.
    for source in sources:
        if source.is_relative_to(machine.outputs):
            link_command = Path(f"{source}-2.params").read_text()
            libraries.update(re.findall(r"-l:(lib[\w+.-]+\.a)", link_command))
        else:
            libraries.add(source.name)
    search = ["dpkg-query", "--search", *(f"*/{name}" for name in libraries)]
    owners = subprocess.check_output(search, text=True)
    return {line.partition(":")[0] for line in owners.splitlines()} | HEADER_ONLY_PACKAGES


class NativeFilesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._machine = machine = machines.named(os.environ.get("HVD_BUILD_FOR"))
        self._first_build_here = not os.path.lexists(machine.outputs) and version != "editable"
        if version == "editable":
            stage.stage()
            build_data["force_include_editable"] |= START_UP_FILE
            return
        sources = stage.build(machine, COMMAND, old_systems.GLIBC_PART)
        binaries = {path: self._stripped(source, path.name) for path, source in sources.items()}
        commands = {
            name: self._stripped(machine.output_of(COMMAND), f"{name}.command")
            for name in stage.commands(sources)
        }
        system = self._suit_old_systems(binaries, commands.values())
        files = binaries | {path: stage.PACKAGE / path for path in stage.stage_text()}
        build_data["force_include"] |= {str(it): f"horovod/{path}" for path, it in files.items()}
        build_data["force_include"] |= START_UP_FILE
        build_data["shared_scripts"] |= {str(copy): name for name, copy in commands.items()}
        for package in third_party_packages(machine, sources.values()):
            notice = Path(self._scratch.name, package)
            notice.write_bytes(Path("/usr/share/doc", package, "copyright").read_bytes())
            build_data["extra_metadata"][str(notice)] = f"third-party/{package}"
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{system}_{machine.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
        if self._first_build_here and not self._machine.tool_prefix:
            # pip builds in a clone that it then deletes, which would strand Bazel's server and
            # outputs. The disk cache keeps the work.
            subprocess.run(["bazel", "clean", "--expunge"], cwd=machines.ROOT, check=True)

    def _stripped(self, binary: Path, name: str) -> Path:
        copy = Path(self._scratch.name, name)
        stage.copy_binary(binary, copy, strip=self._machine.tool("strip"))
        return copy

    def _suit_old_systems(self, binaries: dict[Path, Path], commands: Iterable[Path]) -> str:
        """Adds libhvd_compat.so to `binaries`. Returns the systems that the wheel then serves."""
        compat = Path(self._scratch.name, old_systems.COMPAT)
        if lacking := old_systems.link_compat(self._machine, binaries.values(), compat):
            self.app.display_warning(
                "The wheel will serve only systems as new as this one, because it needs "
                f"{', '.join(sorted(lacking))}. Build releases on Debian 12."
            )
            return "linux"
        binaries[Path("lib", compat.name)] = compat
        for binary in [*binaries.values(), *commands]:
            old_systems.lower(self._machine, binary)
        return old_systems.TAG
