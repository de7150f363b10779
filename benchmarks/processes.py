"""What /proc says about processes."""

import contextlib
from pathlib import Path


def of_each_thread(pid, name):
    """The words of that file, for each thread that lasts until it is read."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            yield (thread / name).read_text().split()


def process_tree(pid):
    children = [int(child) for words in of_each_thread(pid, "children") for child in words]
    return [pid, *(below for child in children for below in process_tree(child))]


def cpu_seconds(pids):
    return sum(int(words[0]) for pid in pids for words in of_each_thread(pid, "schedstat")) / 1e9


def memory_mib(pids):
    """Proportional set sizes, in which a shared page counts once. Mapped files do not count."""
    lines = [x for pid in pids for x in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
    return sum(int(x.split()[1]) for x in lines if x.startswith(("Pss_Anon", "Pss_Shmem"))) / 1024
