"""What every benchmark shares: running a peer, and showing results against their targets."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
TIME_LIMIT = 900


def output_of(*command, **env):
    env = os.environ | {"OMP_NUM_THREADS": "1", "LAUNCHED_AT": str(time.time())} | env
    words = [str(word) for word in command]
    result = subprocess.run(words, env=env, capture_output=True, text=True, timeout=TIME_LIMIT)
    if result.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def output_of_compiled(source, *arguments):
    """Runs one of this folder's C++ programs, compiled for this machine."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program")
        output_of("g++", "-O3", "-march=native", "-std=c++20", HERE / source, "-o", program)
        return output_of(program, *arguments)


def json_in(output):
    """The JSON line that rank 0 prints, without the launcher's prefix."""
    line = next(line for line in output.splitlines() if '{"' in line)
    return json.loads(line[line.index('{"') :])


def json_of(*command, **env):
    return json_in(output_of(*command, **env))


def two_hosts(ranks):
    """hvd takes these two names of this machine for two hosts, and connects them by loopback."""
    return f"localhost:{(ranks + 1) // 2},127.0.0.1:{max(ranks // 2, 1)}"


def under(launcher, ranks, script, *arguments, hosts=None, **env):
    """Runs one of this folder's scripts on this machine. `hosts` is for hvdrun."""
    words = {
        "hvdrun": ["hvdrun", "-np", ranks, *(["-H", hosts] if hosts else []), sys.executable],
        "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
        + ["--master-addr", "127.0.0.1"],
        "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", ranks]
        + ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self,vader", sys.executable],
    }[launcher]
    return json_of(*words, HERE / script, *arguments, GLOO_SOCKET_IFNAME="lo", **env)


@dataclasses.dataclass
class Target:
    what: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self):
        return self.value <= self.at_most if self.at_least is None else self.value >= self.at_least

    def row(self):
        goal = f"at most {self.at_most}" if self.at_least is None else f"at least {self.at_least}"
        return [self.what, f"{self.value:.3g}", goal, "met" if self.met else "MISSED"]


def summarize_steps(pairs):
    """Takes the milliseconds of each local step and of the distributed one after it."""
    local = statistics.median(alone for alone, _ in pairs)
    added = sorted(together - alone for alone, together in pairs)
    middle, reach = len(added) // 2, round(len(added) ** 0.5)
    likely = added[max(middle - reach, 0) : middle + reach + 1]
    return {
        "local": round(local, 1),
        "added": round(added[middle], 2),
        "interval": [round(likely[0], 1), round(likely[-1], 1)],
        "efficiency": round(local / (local + added[middle]), 3),
    }


def duration(microseconds):
    if microseconds < 999.5:
        return f"{microseconds:.3g} µs"
    return f"{microseconds / 1000:.{4 if microseconds >= 999500 else 3}g} ms"


def print_table(header, rows):
    """In Markdown, ready for the docs."""
    table = [[str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    for row in table:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print(flush=True)


def save_plot(path, draw):
    """`draw` gets matplotlib's axes."""
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hvd"})
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(axis="y", alpha=0.3)
    draw(axes)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})
