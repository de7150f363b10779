"""The sharded optimizer beside the unsharded one, DDP, ZeroRedundancyOptimizer and FSDP2."""

import os
import re
import signal
import statistics
import tempfile
from pathlib import Path

from between_hosts import slow_cluster, under_hvdrun, under_torch
from one_host import COLOURS
from report import HERE, TIME_LIMIT, Target, print_table, save_plot, under

import harness  # between_hosts has put its folder on the path.

OURS = {"sharded": "hvd, sharded", "unsharded": "hvd, unsharded"}
PEERS = {"ddp": "DDP", "zero": "ZeroRedundancyOptimizer", "fsdp": "FSDP2"}
GOALS = {"wide": 0.85, "deep": 0.95, "transformer": 0.97}
STEPS = {"wide": 30, "deep": 100, "transformer": 30}
STEPS_BETWEEN_HOSTS = {"wide": 7, "deep": 20, "transformer": 7}


def choices(steps):
    return [f"{name}:{count}" for name, count in steps.items()]


def ratios(options, mode, libraries, title, **env):
    """Of a step to a lone one, by library and model. hvd's are the median of several jobs."""
    runs = {library: [] for library in libraries}
    for turn in range(options.runs):
        for library in OURS if turn else libraries:
            launcher = "hvdrun" if library in OURS else "torchrun"
            words = "adamw.py", mode, library, *choices(STEPS)
            runs[library].append(under(launcher, options.ranks, *words, **env))
    found = {
        library: {name: statistics.median(run[name]["ratio"] for run in its) for name in STEPS}
        for library, its in runs.items()
    }
    rows = [[libraries[it], *(f"{ratio:.2f}" for ratio in found[it].values())] for it in found]
    print_table([f"a step with {title}, over a lone one", *STEPS], rows)
    return found


def steps(options):
    """The time of an AdamW step over a lone process's, sharded and not, beside the peers."""
    found = ratios(options, "time", OURS | PEERS, "AdamW")["sharded"]
    return [
        Target(f"sharded step over a lone one, {name}", found[name], at_most=goal)
        for name, goal in GOALS.items()
    ]


def fused_steps(options):
    """The same with the fused AdamW, sharded and not."""
    # Otherwise chance decides which of the two models' gradients get fresh pages.
    keeps_memory = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
    sharded, plain = ratios(options, "time-fused", OURS, "fused AdamW", **keeps_memory).values()
    return [
        Target(f"fused, sharded over unsharded, {name}", sharded[name] / plain[name], at_most=1)
        for name in STEPS
    ]


def memory(options):
    """The resident memory of a rank's share of AdamW's state, at 2 and 4 ranks."""
    rows, targets = {"unsharded": []}, []
    for ranks in (2, 4):
        found = under("hvdrun", ranks, "adamw.py", "memory", *STEPS)
        rows["unsharded"] = [f"{it['unsharded']:.1f}" for it in found.values()]
        rows[f"{ranks} ranks"] = [f"{it['sharded']:.1f}" for it in found.values()]
        for name, it in found.items():
            ratio = it["sharded"] * ranks / it["unsharded"]
            targets.append(Target(f"state over 1/{ranks}, {name}", ratio, at_most=1.05))
    print_table(["MiB of a rank's state", *STEPS], [[label, *row] for label, row in rows.items()])
    return targets


def between_hosts(options):
    """The time of an AdamW step on two hosts at 1 Gbit/s, sharded and not, beside the peers."""
    slots, found = (1, 1), {}
    with slow_cluster(slots) as cluster:
        for library in OURS | PEERS:
            launch = under_hvdrun if library in OURS else under_torch
            result = launch(
                cluster, slots, "adamw.py", "time", library, *choices(STEPS_BETWEEN_HOSTS)
            )
            found[library] = {name: it["step"] for name, it in result.items()}
    rows = [
        [label, *(f"{ms:.0f}" for ms in found[library].values())]
        for library, label in (OURS | PEERS).items()
    ]
    print_table(["ms of a step at 1 Gbit/s", *STEPS], rows)
    return [
        Target(
            f"1 Gbit/s, sharded over the fastest peer, {name}",
            found["sharded"][name] / min(found[peer][name] for peer in PEERS),
            at_most=1,
        )
        for name in STEPS
    ]


TEXT = Path("/usr/share/common-licenses/GPL-3")
FINETUNE = [HERE.parent / "examples/pytorch_finetune_gpt2.py", TEXT, "--no-dropout"]
FINETUNE += ["--steps", 45, "--block", 64, "--log-every", 1, "--commit-every", 5]


def curve(output):
    """For each step: the number of ranks, and the loss. A step that was taken again counts once."""
    found = {}
    for stretch in output.split("training on ")[1:]:
        for step, loss in re.findall(r"step (\d+): loss (\S+)", stretch):
            found[int(step)] = int(stretch.split()[0]), float(loss)
    return found


def disturbed_run(folder):
    """Three ranks lose one. Later the job is stopped, and four ranks resume it."""
    options = {"flags": ["--min-np", 2, "--state-dir", folder], "timeout": TIME_LIMIT}
    words = [*FINETUNE, "--sharded", "--batch-size", 2]
    with harness.start(*words, np=3, **options) as job:
        (pid,) = job.wait_for_output(r"rank 1 has pid (\d+)")
        job.wait_for_output("step 17:")
        os.kill(int(pid), signal.SIGKILL)
        job.wait_for_output("step 32:")
        os.kill(job.pid, signal.SIGTERM)
        first = job.wait(check=False).stdout
    return curve(first + harness.run(*words, np=4, **options).stdout)


def finetune(options):
    """The loss of distilgpt2, sharded through a lost rank and a restart, beside unsharded."""
    plain = curve(harness.run(*FINETUNE, "--batch-size", 3, np=2, timeout=TIME_LIMIT).stdout)
    with tempfile.TemporaryDirectory() as folder:
        sharded = disturbed_run(folder)
    if options.plots:
        save_plot(options.plots / "sharded.svg", lambda axes: draw(axes, plain, sharded))
    gap = max(abs(sharded[step][1] - loss) for step, (_, loss) in plain.items())
    return [Target("distilgpt2: largest difference in the loss", gap, at_most=1e-3)]


def draw(axes, plain, sharded):
    numbers = sorted(plain)
    ranks, losses = zip(*map(sharded.get, numbers), strict=True)
    axes.plot(numbers, [plain[it][1] for it in numbers], color="gray", label="unsharded, 2 ranks")
    axes.plot(numbers, losses, "o", markersize=4, color=COLOURS["hvd"], label="sharded")
    changes = [0, *(index for index in range(1, len(ranks)) if ranks[index] != ranks[index - 1])]
    causes = ["", "one is killed: ", "stopped, and resumed: "]
    for index, cause in zip(changes, causes, strict=True):
        place = numbers[index] - 0.5
        if index:
            axes.axvline(place, color="gray", linestyle=":", linewidth=1)
        where = {"transform": axes.get_xaxis_transform(), "color": COLOURS["hvd"]}
        axes.text(place + 0.5, 0.02, f"{cause}{ranks[index]} ranks", fontsize=9, **where)
    axes.margins(y=0.12)
    axes.set(xlabel="step", ylabel="loss", title="Fine-tuning distilgpt2 with a sharded AdamW")
