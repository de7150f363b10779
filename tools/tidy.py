"""Runs clang-tidy on all that Bazel compiles, or on the files under the given folders.

Nearly all of clang-tidy's time goes to system headers, so files are checked together, as one
translation unit, unless their local names clash.
"""

import collections
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from machines import ROOT

Flags = tuple[str, ...]

SEARCH_FLAGS = ("-iquote", "-isystem")
CLANG_FLAGS = ["-Wno-unknown-warning-option", "-ferror-limit=0"]
# The name in a definition that starts in the first column.
DEFINITION = re.compile(
    r"^(?:(?:class|struct|enum class|enum) (\w+)"
    r"|(?![A-Z_]+\(|namespace )\w[^\n(=]*?[ *&](\w+)(?:\(|\[| =|\{|;))",
    re.MULTILINE,
)


def bazel(*arguments: str) -> str:
    result = subprocess.run(["bazel", *arguments], cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def compilations() -> dict[str, Flags]:
    """The flags that matter to a parser, by source file."""
    graph = json.loads(bazel("aquery", "--output=jsonproto", 'mnemonic("CppCompile", //...)'))
    # Bazel's execution root links only what the last build needed, so clang-tidy runs in ROOT.
    output_base = bazel("info", "output_base").strip()
    found = {}
    for action in graph["actions"]:
        words = action["arguments"]
        source = words[words.index("-c") + 1]
        flags = [word for word in words if re.match(r"-(D(?!__)|I|m|std=|W(?!l,))", word)]
        flags += [a + b for a, b in zip(words, words[1:], strict=False) if a in SEARCH_FLAGS]
        flags = [re.sub(r"^(-\w+?)(?=external/)", rf"\1{output_base}/", flag) for flag in flags]
        if (ROOT / source).is_file() and not source.startswith(("bazel-out/", "external/")):
            found[source] = tuple(flags)
    return found


def local_names(source: str) -> set[str]:
    text = (ROOT / source).read_text()
    return {name for match in DEFINITION.findall(text) for name in match if name}


def units(sources: list[str]) -> list[list[str]]:
    """Packs files into few groups within which no name is defined twice."""
    groups: list[tuple[list[str], set[str]]] = []
    for source in sources:
        names = local_names(source)
        group = next((group for group in groups if not group[1] & names), None)
        if group is None:
            groups.append(group := ([], set()))
        group[0].append(source)
        group[1].update(names)
    return [members for members, _ in groups]


def check(sources: list[str], flags: list[str]) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as unit:
        unit.writelines(f'#include "{source}"\n' for source in sources)
        unit.flush()
        folders = "|".join(path.name for path in ROOT.iterdir() if (path / "BUILD.bazel").exists())
        settings = [f"--config-file={ROOT}/.clang-tidy", rf"--header-filter=^(\./)?({folders})/"]
        result = subprocess.run(
            ["clang-tidy", "--quiet", *settings, unit.name, "--", *flags, *CLANG_FLAGS],
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
    broken = set(re.findall(r"^(?:\./)?(\S+?):.*\[clang-diagnostic-error", result.stdout, re.M))
    if broken and len(sources) > 1:  # A clash that units() did not foresee.
        apart = [source for source in sources if source in broken]
        if len(apart) in (0, len(sources)):
            apart = sources[::2]
        parts = [apart, [source for source in sources if source not in apart]]
        return all([check(part, flags) for part in parts])  # noqa: C419
    if result.returncode:
        print(result.stdout or result.stderr)
    return result.returncode == 0


def main(folders: list[str]) -> bool:
    generated = bazel("query", 'kind("genrule", //proto/...)').split()
    bazel("build", "//proto:types", *generated)
    flags = compilations()
    families = collections.defaultdict(list)
    for source in sorted(flags):
        if source.startswith(tuple(folders) or ""):
            # Stand-ins for system headers must not reach the files that want the real ones.
            stand_ins = tuple(flag for flag in flags[source] if flag.startswith("-Itests/"))
            families[source.partition("/")[0], stand_ins].append(source)

    def check_unit(unit: list[str]) -> bool:
        return check(unit, list(dict.fromkeys(f for source in unit for f in flags[source])))

    largest_first = sorted((u for sources in families.values() for u in units(sources)), key=len)[
        ::-1
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(check_unit, largest_first)))


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
