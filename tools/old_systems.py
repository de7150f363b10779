"""Makes binaries that were built on Debian 12 load on every manylinux_2_28 system.

Gloo, gRPC and Abseil come compiled, so an older toolchain could not do that. Instead, each import
that asks for a newer glibc or libstdc++ loses its version. Most of those symbols were there all
along. libhvd_compat.so has the rest: glibc's from old_glibc.cc, and libstdc++'s from its archive.
"""

import re
import struct
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from machines import Machine

TAG = "manylinux_2_28"
COMPAT = "libhvd_compat.so"
GLIBC_PART = "//tools:old_glibc"

_NEWEST = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
# These got a new version only because they moved into libc, or became faster.
_UNCHANGED = re.compile(
    r"dl(addr1?|close|error|open|sym|vsym)|exp|log2?|pow|__libc_start_main|pthread_(attr_setstacksize"
    r"|create|detach|join|key_\w+|mutex_trylock|once|rwlock_\w+|sigmask|setattr_default_np"
    r"|[gs]et(affinity_np|name_np|specific))"
)
# Where glibc kept them before 2.34.
_OLD_HOMES = ["libpthread.so.0", "libdl.so.2"]
_NO_VERSION = 1
_IGNORED_TAG = 0x6FFFFDF8  # DT_CHECKSUM


def _is_too_new(version: str) -> bool:
    family, _, number = version.rpartition("_")
    return family in _NEWEST and tuple(map(int, number.split("."))) > _NEWEST[family]


def _symbols(machine: Machine, *arguments: str | Path) -> list[list[str]]:
    command = [machine.tool("nm"), "--portability", "--quiet", *arguments]
    return [line.split() for line in subprocess.check_output(command, text=True).splitlines()]


def _imports(machine: Machine, binary: Path) -> dict[str, str]:
    """The version of each import, which is empty if it has none."""
    names = [line[0] for line in _symbols(machine, "--dynamic", "--undefined-only", binary)]
    return {name: version for name, _, version in (each.partition("@") for each in names)}


def too_new(machine: Machine, binaries: Iterable[Path]) -> set[str]:
    imports = (each for binary in binaries for each in _imports(machine, binary).items())
    return {name for name, version in imports if _is_too_new(version)}


def link_compat(machine: Machine, binaries: Iterable[Path], library: Path) -> set[str]:
    """Writes libhvd_compat.so for these binaries. Returns the imports that it can't stand in for.

    It takes only the archive's members that it must. They use the system's libstdc++ for all else,
    since two copies of the locales or of the exception machinery would not mix.
    """
    compiler = machine.tool("g++")
    archive = subprocess.check_output([compiler, "-print-file-name=libstdc++.a"], text=True).strip()
    member_of = {
        name: place.rstrip("]:").rpartition("[")[2]
        for place, name, *_ in _symbols(machine, "-A", "--extern-only", "--defined-only", archive)
    }
    glibc_part = machine.output_of(GLIBC_PART).with_name("libold_glibc.a")
    supplied = {line[1] for line in _symbols(machine, "-Ag", "--defined-only", glibc_part)}
    wanted = too_new(machine, binaries)
    members: set[str] = set()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([machine.tool("ar"), "x", archive], cwd=folder, check=True)
        exports = "".join(f"{name};" for name in sorted(wanted))
        Path(folder, "exports").write_text(f"{{ global: {exports} local: *; }};")
        link = [compiler, "-shared", "-o", str(library), f"-Wl,-soname,{COMPAT},--gc-sections"]
        link += ["-Wl,--version-script=exports,--whole-archive", str(glibc_part)]
        lacking = wanted
        while True:
            members |= {member_of[name] for name in lacking if name in member_of}
            subprocess.run(
                [*link, "-Wl,--no-whole-archive", *sorted(members)], cwd=folder, check=True
            )
            imports = _imports(machine, library)
            lacking = {name for name, version in imports.items() if _is_too_new(version or "any_0")}
            lacking |= {name for name in imports if not imports[name] and name in member_of}
            if members >= {member_of[name] for name in lacking if name in member_of}:
                break
    left = (wanted - supplied - set(member_of)) | lacking
    return {name for name in left if not _UNCHANGED.fullmatch(name)}


def lower(machine: Machine, binary: Path) -> None:
    if not (names := too_new(machine, [binary])):
        return
    added = _OLD_HOMES if all(map(_UNCHANGED.fullmatch, names)) else [*_OLD_HOMES, COMPAT]
    flags = [word for name in added for word in ("--add-needed", name)]
    subprocess.run(["patchelf", *flags, binary], check=True)
    with binary.open("r+b") as file:
        elf = ELFFile(file)
        for offset, replacement in [*_drop_versions(elf), *_search_compat_last(elf)]:
            file.seek(offset)
            file.write(replacement)


def _section(elf: ELFFile, name: str) -> Any:
    """Its class depends on its name."""
    return elf.get_section_by_name(name)


def _drop_versions(elf: ELFFile) -> list[tuple[int, bytes]]:
    """The edits of the file, as offsets and new bytes."""
    needs = _section(elf, ".gnu.version_r")
    dropped, kept = set(), []
    for library, listed in needs.iter_versions():
        versions = list(listed)
        dropped |= {each["vna_other"] for each in versions if _is_too_new(each.name)}
        if versions := [each for each in versions if not _is_too_new(each.name)]:
            kept.append((library, versions))
    table, size = b"", 16  # Of an Elf64_Verneed, and of an Elf64_Vernaux.
    for library, versions in kept:
        to_next = 0 if library is kept[-1][0] else size * (1 + len(versions))
        table += struct.pack("<HHIII", 1, len(versions), library["vn_file"], size, to_next)
        for each in versions:
            fields = [each[f"vna_{name}"] for name in ("hash", "flags", "other", "name")]
            table += struct.pack("<IHHII", *fields, 0 if each is versions[-1] else size)
    edits = [(needs["sh_offset"], table)]
    # The number of libraries stands in the section's header and in the dynamic section.
    header = elf["e_shoff"] + elf.get_section_index(needs.name) * elf["e_shentsize"]
    edits.append((header + 44, struct.pack("<I", len(kept))))  # sh_info
    edits += [(at, struct.pack("<Q", len(kept))) for at, _ in _dynamic(elf, "DT_VERNEEDNUM")]
    if not kept:  # The loader would read a first entry whatever the number, so the tags must go.
        kinds = ["DT_VERNEED", *["DT_VERSYM"] * (not _dynamic(elf, "DT_VERDEF"))]
        for at, _ in (entry for kind in kinds for entry in _dynamic(elf, kind)):
            edits.append((at - 8, struct.pack("<Q", _IGNORED_TAG)))
    indices = _section(elf, ".gnu.version")
    for number, (index,) in enumerate(struct.iter_unpack("<H", indices.data())):
        if index in dropped:
            edits.append((indices["sh_offset"] + 2 * number, struct.pack("<H", _NO_VERSION)))
    return edits


def _dynamic(elf: ELFFile, kind: str) -> list[tuple[int, int]]:
    """The offset and the value of each entry of that kind in the dynamic section."""
    section = _section(elf, ".dynamic")
    tags = enumerate(section.iter_tags())
    start = section["sh_offset"] + 8
    return [(start + 16 * n, tag["d_val"]) for n, tag in tags if tag["d_tag"] == kind]


def _search_compat_last(elf: ELFFile) -> list[tuple[int, bytes]]:
    """patchelf puts new libraries first, where ours would hide a newer system's own symbols."""
    offsets, names = zip(*_dynamic(elf, "DT_NEEDED"), strict=True)
    strings = _section(elf, ".dynstr")
    ordered = sorted(names, key=lambda name: strings.get_string(name) == COMPAT)
    return [(at, struct.pack("<Q", name)) for at, name in zip(offsets, ordered, strict=True)]
