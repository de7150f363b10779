"""The machines that a build can be for: this one, or AArch64 from Debian on x86-64."""

import dataclasses
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CROSS_FOLDER = Path.home() / ".cache/hvd/aarch64"


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str = platform.machine()
    tool_prefix: str = ""
    system: Path = Path("/")  # Where its Debian packages are.
    startup_flags: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    build_flags: tuple[str, ...] = ()
    outputs: Path = ROOT / "bazel-bin"

    def tool(self, name: str) -> str:
        return self.tool_prefix + name

    def bazel(self, verb: str, *arguments: str) -> list[str]:
        more = self.build_flags if verb == "build" else ()
        return ["bazel", *self.startup_flags, verb, *self.flags, *more, *arguments]

    def output_of(self, target: str) -> Path:
        return self.outputs / target.removeprefix("//").replace(":", "/")

    def library(self, name: str) -> Path:
        folders = [f"usr/lib/{self.name}-linux-gnu", f"lib/{self.name}-linux-gnu", "usr/lib"]
        paths = [self.system / folder / name for folder in folders]
        return [path for path in paths if path.exists()][0]


def unpack_debian(folder: Path, architecture: str, packages: list[str]) -> None:
    """Puts the packages and all that they need into a new folder, and runs none of their code."""
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    ask = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Release: bookworm"]
    mirror = subprocess.check_output(ask, text=True).split()[0]
    options = ["--quiet", "--variant=extract", f"--architectures={architecture}"]
    options.append(f"--include={','.join(packages)}")
    subprocess.run(["mmdebstrap", *options, "bookworm", draft, mirror], check=True)
    for link in draft.rglob("*"):  # Absolute links would lead to this machine's own files.
        if link.is_symlink() and (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(os.path.relpath(draft / target.relative_to("/"), link.parent))
    draft.rename(folder)


def _cross_to_aarch64() -> Machine:
    system, prefix = CROSS_FOLDER / "system", "aarch64-linux-gnu-"
    if not system.exists():
        section = (ROOT / "tools/debian-packages.txt").read_text().split("[")[1]
        unpack_debian(system, "arm64", [*re.findall(r"^\S+-dev$", section, re.M), "catch2"])
    compiler = CROSS_FOLDER / "gcc"
    compiler.write_text(f'#!/bin/sh\nexec {prefix}gcc --sysroot="{system}" "$@"\n')
    compiler.chmod(0o755)
    folders = ["lib/aarch64-linux-gnu", "share"]
    variables = {
        "CC": compiler,
        "CCL_ROOT": "",
        "PKG_CONFIG_LIBDIR": ":".join(f"{system}/usr/{folder}/pkgconfig" for folder in folders),
        "PKG_CONFIG_SYSROOT_DIR": system,
    }
    base = CROSS_FOLDER / "bazel"
    return Machine(
        "aarch64",
        prefix,
        system,
        startup_flags=(f"--output_base={base}", "--max_idle_secs=60"),
        flags=tuple(f"--repo_env={name}={value}" for name, value in variables.items()),
        build_flags=("--define=cross=aarch64", "--symlink_prefix=/"),
        outputs=base / "execroot/hvd/bazel-out/k8-opt/bin",
    )


def named(name: str | None) -> Machine:
    if name in (None, "", platform.machine()):
        return Machine()
    if (platform.machine(), name) != ("x86_64", "aarch64"):
        sys.exit(f"Can't build for {name} here: the only cross build is for aarch64, on x86_64.")
    return _cross_to_aarch64()


if __name__ == "__main__":  # machines.py NAME TARGET...: builds them, and prints their paths.
    machine, targets = named(sys.argv[1]), sys.argv[2:]
    subprocess.run(machine.bazel("build", *targets), cwd=ROOT, check=True)
    print(*map(machine.output_of, targets), sep="\n")
