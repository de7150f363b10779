"""How soon a fault is reported, and how soon training goes on."""

import contextlib
import importlib.util
import math
import os
import queue
import re
import signal
import statistics
import subprocess
import sys
import threading
import time

from processes import process_tree
from report import HERE, Target, duration, output_of, print_table

PATIENCE = 10  # Seconds to wait for a report.
LONG_PATIENCE = 60  # Seconds to wait for a start or a restart.

# For each fault: its label, the line that reports it, and hvd's limit in seconds, if any.
FAULTS = {
    "kill": ("a rank is killed: error", "error at", 0.1),
    "agent": ("an agent is killed: error", r"\[0\].*error at", 0.1),
    "host": ("a host goes silent: error", "error at", 5),
    "stop": ("a rank is stopped: warning or error", "stopped|error at", 5),
    "deadlock": (
        "ranks block on different collectives: warning or error",
        r"job\.py:\d|error at",
        2,
    ),
    "replace": ("a rank is killed: a step on two ranks again", "resumed at", None),
    "spare": ("the same, with a spare", "resumed at", 0.25),
    "shrink": ("a rank is killed: a step on the one that is left", "resumed at", 0.5),
}
RECOVERIES = {
    "replace": ["--max-restarts", "1"],
    "spare": ["--spares", "1"],
    "shrink": ["--min-np", "1"],
}
# torchrun has no agent on the data path, and restarts a node's ranks only all together.
HVD_ALONE = {"agent", "spare", "shrink"}


def launchers_for(fault):
    has_torchft = fault == "replace" and importlib.util.find_spec("torchft")
    return ["hvdrun", *["torchrun"] * (fault not in HVD_ALONE), *["torchft"] * bool(has_torchft)]


def command(launcher, fault):
    if launcher == "torchft":
        prepare = 'hostname localhost && ip link set lo up && exec "$@"'
        alone = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", prepare, "sh"]
        return [*alone, sys.executable, HERE / "torchft_job.py"]
    script = [HERE / "faulty_job.py", "horovod" if launcher == "hvdrun" else "ddp", fault]
    if launcher == "hvdrun":
        hosts = ["-np", "2", "-H", "localhost:1,127.0.0.1:1"]
        return ["hvdrun", *hosts, *RECOVERIES.get(fault, []), sys.executable, *script]
    flags = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--max-restarts={int(fault in RECOVERIES)}",
    ]
    return [sys.executable, "-m", "torch.distributed.run", *flags, *script]


@contextlib.contextmanager
def timed_lines(words):
    """Yields a queue of the command's lines, each with its time, and stops the command after."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    job = subprocess.Popen(
        words, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    lines = queue.SimpleQueue()

    def read():
        for line in job.stdout:
            stamp = re.search(r"(?:fault|error|resumed) at ([\d.]+)", line)
            lines.put((float(stamp[1]) if stamp else time.monotonic(), line))

    threading.Thread(target=read, daemon=True).start()
    try:
        yield lines
    finally:
        family = process_tree(job.pid) if job.poll() is None else []
        job.terminate()
        for pid in family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
        job.wait()


def seconds_to_report(launcher, fault):
    patterns, times = {"fault": "fault at", "report": FAULTS[fault][1]}, {}
    deadline = time.monotonic() + LONG_PATIENCE
    with timed_lines(command(launcher, fault)) as lines, contextlib.suppress(queue.Empty):
        while len(times) < len(patterns):
            at, line = lines.get(timeout=max(deadline - time.monotonic(), 0))
            for event, pattern in patterns.items():
                if re.search(pattern, line):
                    times.setdefault(event, at)
            if "fault" in times and fault not in RECOVERIES:
                deadline = times["fault"] + PATIENCE
    if "fault" not in times:
        sys.exit(f"the job under {launcher} did not reach its fault")
    return times.get("report", math.inf) - times["fault"]


def seconds_to_import():
    """Up to the first optimizer, for which PyTorch loads its compiler."""
    program = "import os, torch; torch.optim.SGD([torch.ones(1)]); os._exit(0)"
    began = time.monotonic()
    output_of(sys.executable, "-c", program)
    return time.monotonic() - began


def faults(options):
    """The time to detect each fault, and to recover from a kill, beside torchrun and torchft."""
    rows, targets = [], []
    for fault, (label, _, limit) in FAULTS.items():
        row = [label]
        for launcher in launchers_for(fault):
            times = [seconds_to_report(launcher, fault)]
            # A report that takes over a second comes from a timer, and does not vary.
            while len(times) < options.runs and (times[0] < 1 or fault in RECOVERIES):
                times.append(seconds_to_report(launcher, fault))
            seconds = statistics.median(times)
            patience = LONG_PATIENCE if fault in RECOVERIES else PATIENCE
            row.append(duration(seconds * 1e6) if seconds < math.inf else f"none in {patience} s")
            if launcher == "hvdrun" and limit:
                targets.append(Target(f"{label} (seconds)", seconds, at_most=limit))
            if launcher == "hvdrun" and fault == "replace":
                loading = statistics.median(seconds_to_import() for _ in range(options.runs))
                targets.append(
                    Target("the same, beyond the import (seconds)", seconds - loading, at_most=0.3)
                )
        rows.append([*row, "", ""][:4])
    rows.append(["Python's start and PyTorch's import alone", duration(loading * 1e6), "", ""])
    print_table(["two ranks", "hvd, as two hosts", "torchrun, DDP on Gloo", "torchft"], rows)
    return targets
