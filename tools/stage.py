"""Builds the native files and puts them into plugins/horovod, laid out as in the wheel."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from machines import ROOT, Machine

PACKAGE = ROOT / "plugins/horovod"
USER_SETTINGS = ROOT / "user.bazelrc"

# Each Bazel target's folder in the package.
BINARIES = {
    "//backends/cuda:libhvd_cuda.so": "lib",
    "//backends/gloo:libhvd_no_verbs.so": "lib",
    "//backends/oneccl:hvd-oneccl": "bin",
    "//client:libhvd.so": "lib",
    "//daemon:hvd-agent": "bin",
    "//launcher:hvdctl": "bin",
    "//launcher:hvdrun": "bin",
    "//plugins:_native.abi3.so": "common",
    "//plugins/jax:libhvd_jax.so": "lib",
    "//plugins/tensorflow:libhvd_tensorflow.so": "lib",
}

# The folder in the package for the files of client/ that C and C++ programs build with.
TEXT_FILES = {
    "include/hvd/*": "include/hvd",
    "package/*.cmake": "lib/cmake/hvd",
    "package/*.pc": "lib/pkgconfig",
}

# These come from the machine that runs the package.
SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s|cuda|ccl))\.so")
# Only Gloo's RDMA transport needs these, and hvd does not use it. See detach_verbs().
VERBS_LIBRARY = re.compile(r"lib(ibverbs|nl-.*)\.so")


def wanted_binaries(machine: Machine) -> dict[str, str]:
    """A back end's binary is a target only where Bazel finds its toolkit."""
    query = machine.bazel("query", "--noshow_progress", "kind(cc_binary, //backends/...)")
    result = subprocess.run(query, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit("The build failed.")
    return {
        target: folder
        for target, folder in BINARIES.items()
        if not target.startswith("//backends/") or target in result.stdout.split()
    }


def bundled_libraries(machine: Machine, binaries: Iterable[Path]) -> dict[str, Path]:
    """The shared libraries that must travel with the binaries, by the names that they ask for."""
    ours = {target.rpartition(":")[2] for target in BINARIES}
    found: dict[str, Path] = {}
    while binaries:
        listing = subprocess.check_output(["readelf", "--dynamic", *binaries], text=True)
        names = set(re.findall(r"\(NEEDED\).*\[(.+)\]", listing)) - ours - set(found)
        new = {
            name: machine.library(name)
            for name in names
            if not SYSTEM_LIBRARY.match(name) and not VERBS_LIBRARY.match(name)
        }
        found |= new
        binaries = list(new.values())
    return found


def replace(destination: Path, write: Callable[[Path], object]) -> None:
    """Swaps the file in one step, so that running jobs keep the old one."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = destination.with_name(f".{destination.name}.{os.getpid()}")
    try:
        write(draft)
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)


def detach_verbs(binary: Path) -> None:
    """Makes a binary that links libibverbs load without it, and never call it.

    NCCL in the agent must get the host's libibverbs, which alone matches the host's InfiniBand
    drivers. A copy of ours would be found first, and under another name its symbols still would.
    """
    readelf = ["readelf", "--wide", "--sections", "--dyn-syms", str(binary)]
    listing = subprocess.run(readelf, capture_output=True, text=True, check=True).stdout
    imports = re.findall(r"^ *(\d+):.* UND \w+@IBVERBS_", listing, re.MULTILINE)
    if not imports:
        return
    (table,) = re.findall(r" DYNSYM +\w+ (\w+)", listing)
    symbol_bytes, info_offset, weak_function = 24, 4, b"\x22"  # Of an Elf64_Sym.
    with binary.open("r+b") as file:
        for index in imports:
            file.seek(int(table, 16) + int(index) * symbol_bytes + info_offset)
            file.write(weak_function)
    replacement = ["--replace-needed", "libibverbs.so.1", "libhvd_no_verbs.so"]
    subprocess.run(["patchelf", *replacement, binary], check=True)


def copy_binary(source: Path, destination: Path, *, strip: str | None = None) -> None:
    """The copy finds its libraries in the package's lib folder."""
    shutil.copyfile(source, destination)
    destination.chmod(0o755)
    if strip:  # First, because strip can damage what patchelf has rearranged.
        subprocess.run([strip, "--strip-unneeded", destination], check=True)
    detach_verbs(destination)
    # The agent has the loader add the user's own oneCCL to its worker.
    subprocess.run(["patchelf", "--remove-needed", "libccl.so.1", destination], check=True)
    # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH, where conda may have namesakes.
    rpath = ["--force-rpath", "--set-rpath", "$ORIGIN/../lib"]
    subprocess.run(["patchelf", *rpath, destination], check=True)


def install_binary(source: Path, destination: Path) -> None:
    def write(draft: Path) -> None:
        copy_binary(source, draft)
        os.utime(draft, ns=(built, built))

    built = max(source.stat().st_mtime_ns, Path(__file__).stat().st_mtime_ns)
    if not destination.exists() or destination.stat().st_mtime_ns != built:
        replace(destination, write)


def install_text(source: Path, destination: Path) -> None:
    (version,) = re.findall(r'kVersion\[\] = "(.+)"', (ROOT / "proto/types.h").read_text())
    text = source.read_bytes().replace(b"@VERSION@", version.encode())
    if not destination.exists() or destination.read_bytes() != text:
        replace(destination, lambda draft: draft.write_bytes(text))


def build(machine: Machine, *more_targets: str) -> dict[Path, Path]:
    """Returns the source of each binary of the package, by its path there."""
    if not shutil.which("bazel"):
        sys.exit("Building hvd needs Bazel and some libraries: run ./dev setup in a checkout.")
    if not USER_SETTINGS.exists():  # So that pip's temporary clones reuse earlier work.
        USER_SETTINGS.write_text("build --disk_cache=~/.cache/hvd/bazel\n")
    wanted = wanted_binaries(machine)
    quiet = ["--show_result=0", "--ui_event_filters=-info", "--show_progress_rate_limit=5"]
    if subprocess.run(machine.bazel("build", *quiet, *wanted, *more_targets), cwd=ROOT).returncode:
        sys.exit("The build failed.")
    outputs = {machine.output_of(target): folder for target, folder in wanted.items()}
    libraries = bundled_libraries(machine, outputs)
    ours = {Path(folder, binary.name): binary for binary, folder in outputs.items()}
    return ours | {Path("lib", name): path for name, path in libraries.items()}


def stage_text() -> list[Path]:
    """Returns the files' paths in the package."""
    sources = {
        Path(folder, source.name): source
        for pattern, folder in TEXT_FILES.items()
        for source in (ROOT / "client").glob(pattern)
    }
    for path, source in sources.items():
        install_text(source, PACKAGE / path)
    return list(sources)


def stage(*more_targets: str) -> dict[Path, Path]:
    """Like build() for this machine, and puts the files in place."""
    staged = build(Machine(), *more_targets)
    for path, source in staged.items():
        install_binary(source, PACKAGE / path)
    # What an earlier build needed could still be found.
    for library in PACKAGE.glob("lib/lib*.so*"):
        if library.relative_to(PACKAGE) not in staged:
            library.unlink()
    stage_text()
    return staged


def commands(staged: dict[Path, Path]) -> dict[str, str]:
    """The program in horovod/bin for each command on PATH."""
    programs = {path.name: path.name for path in staged if path.parent.name == "bin"}
    programs.pop("hvd-oneccl", None)  # Only the agent starts it.
    return programs | {"horovodrun": "hvdrun"}


if __name__ == "__main__":
    for command, program in commands(stage(*sys.argv[1:])).items():
        link = ROOT / ".venv/bin" / command
        if link.parent.is_dir() and not link.is_symlink():
            link.unlink(missing_ok=True)
            link.symlink_to(f"../../plugins/horovod/bin/{program}")
