"""Benchmarks on one host. Each takes the options of run.py and returns its targets."""

import os
import re

from report import Target, duration, output_of_compiled, print_table, save_plot, two_hosts, under

SIZES = ["1KiB", "64KiB", "1024KiB", "16384KiB", "65536KiB"]
MANY = "200x4KiB"
LABELS = dict(
    zip(
        [*SIZES, MANY], ["1 KiB", "64 KiB", "1 MiB", "16 MiB", "64 MiB", "200 x 4 KiB"], strict=True
    )
)
NAMES = {
    "hvd": "hvd, named",
    "unnamed": "hvd, unnamed",
    "gloo": "PyTorch's Gloo (TCP)",
    "mpi": "Open MPI",
    "limit": "limit.cc",
}
COLOURS = {
    "hvd": "#0072b2",
    "unnamed": "#56b4e9",
    "gloo": "#d55e00",
    "mpi": "#009e73",
    "limit": "#777777",
}
MODELS = {"wide": 50, "deep": 200, "transformer": 50}  # How many steps of each are timed.

# Targets for named tensors. FASTER_THAN is the least speed-up over a peer, and WITHIN is the most
# time as a multiple of the peer's.
FASTER_THAN = {
    "gloo": {"1KiB": 8, "64KiB": 8, "1024KiB": 4, MANY: 100},
    "mpi": dict.fromkeys([*SIZES[1:], MANY], 1),
}
WITHIN = {"mpi": {"1KiB": 1}, "limit": {"16384KiB": 1.15, "65536KiB": 1.15}}


def limit(ranks):
    times = re.findall(r"(\w+) (\S+) us", output_of_compiled("limit.cc", ranks))
    return {size: float(time) for size, time in times}


def allreduce(options):
    """The time of an allreduce, by size."""
    ranks = options.ranks
    measure = {
        "hvd": lambda: under("hvdrun", ranks, "allreduce.py", "horovod"),
        "unnamed": lambda: under("hvdrun", ranks, "allreduce.py", "unnamed"),
        "gloo": lambda: under("torchrun", ranks, "allreduce.py", "gloo"),
        "mpi": lambda: under("mpirun", ranks, "allreduce.py", "mpi"),
        "limit": lambda: limit(ranks),
    }
    if ranks > len(os.sched_getaffinity(0)):  # limit.cc spins, so each rank needs a core.
        del measure["limit"]
    times = {peer: {} for peer in measure if peer in ("hvd", "unnamed", *options.peers)}
    for _ in range(options.runs):  # The peers take turns, so that all see the same machine.
        for peer, best in times.items():
            for case, time in measure[peer]().items():
                if case in LABELS:
                    best[case] = min(time, best.get(case, time))
    rows = [
        [NAMES[peer], *(duration(best[case]) if case in best else "" for case in LABELS)]
        for peer, best in times.items()
    ]
    print_table([f"allreduce, {ranks} ranks", *LABELS.values()], rows)
    if options.plots:
        save_plot(options.plots / "allreduce.svg", lambda axes: draw_allreduce(axes, times, ranks))

    ours, targets = times["hvd"], []
    for peer, theirs in times.items():
        for case, goal in FASTER_THAN.get(peer, {}).items():
            what = f"{LABELS[case]}: times faster than {NAMES[peer]}"
            targets.append(Target(what, theirs[case] / ours[case], at_least=goal))
        for case, goal in WITHIN.get(peer, {}).items():
            what = f"{LABELS[case]}: time over that of {NAMES[peer]}"
            targets.append(Target(what, ours[case] / theirs[case], at_most=goal))
    return targets


def growth(options):
    """Time and memory at ten times the bytes, and at ten times the tensors."""
    result = under("hvdrun", options.ranks, "growth.py")
    rows = [[x, duration(it["microseconds"]), f"{it['mib']:.1f}"] for x, it in result.items()]
    print_table(["allreduce", "time", "MiB that a rank gains"], rows)
    cases = list(result)
    return [
        Target(
            f"{large}: time for each byte, over that at {small}",
            result[large]["microseconds"] / result[small]["microseconds"] / 10,
            at_most=1,
        )
        for small, large in (cases[:2], cases[2:])
    ]


def draw_allreduce(axes, times, ranks):
    kib = [int(size.removesuffix("KiB")) for size in SIZES]
    for peer, best in times.items():
        style = {"linestyle": "--"} if peer == "limit" else {"marker": "o"}
        axes.loglog(kib, [best[x] for x in SIZES], label=NAMES[peer], color=COLOURS[peer], **style)
    axes.minorticks_off()
    axes.set_xticks(kib, [LABELS[size] for size in SIZES])
    axes.yaxis.set_major_formatter(lambda value, _: duration(value))
    axes.set_title(f"Time of a float32 allreduce among {ranks} ranks on one host")


def show_added_time(options, name, results):
    """Shows what each library adds to a step. The last is the peer."""

    def cell(result):
        return "{} ({} to {})".format(result["added"], *result["interval"])

    *ours, peer = results
    models = [model for model in MODELS if model in results[peer]]
    rows = [[library, *(cell(results[library][x]) for x in models)] for library in results]
    rows.append(["the step alone", *(results[ours[0]][model]["local"] for model in models)])
    print_table(["ms added to a step (95% interval)", *models], rows)

    def draw(axes):
        width = 0.8 / len(results)
        for index, (library, result) in enumerate(results.items()):
            places = [x + (index - len(ours) / 2) * width for x in range(len(models))]
            colour = COLOURS["gloo"] if library == peer else [COLOURS["hvd"], "#56b4e9"][index % 2]
            heights = [result[model]["added"] for model in models]
            axes.bar_label(axes.bar(places, heights, width, label=library, color=colour))
        axes.set_xticks(range(len(models)), models)
        axes.set_title(f"Milliseconds added to a training step, {options.ranks} ranks")

    if options.plots and name:
        save_plot(options.plots / f"{name}.svg", draw)


def added_time(options, name, results, goal, where=""):
    """Holds each library but the last, which is the peer, against `goal`."""
    show_added_time(options, name, results)
    *ours, peer = results
    return [
        Target(
            f"{where}{model}: time that {library} adds, over that of {peer}",
            results[library][model]["added"] / results[peer][model]["added"],
            at_most=goal,
        )
        for library in ours
        for model in MODELS
        if model in results[peer]
    ]


def steps_of(library, options, hosts=None):
    """Runs train.py."""
    models = [f"{model}:{options.steps or MODELS[model]}" for model in options.models]
    launcher = "torchrun" if library in ("ddp", "fsdp") else "hvdrun"
    return under(launcher, options.ranks, "train.py", library, *models, hosts=hosts)


def train(options):
    """The time that DistributedOptimizer adds to a PyTorch training step, beside DDP."""
    results = {"hvd": steps_of("horovod", options), "DDP on Gloo": steps_of("ddp", options)}
    return added_time(options, "train", results, goal=0.2)


def train_fast_link(options):
    """The same between two hosts on an unlimited link."""
    results = {
        "hvd": steps_of("horovod", options, two_hosts(options.ranks)),
        "DDP on Gloo": steps_of("ddp", options),  # Gloo uses TCP within a host too.
    }
    return added_time(options, None, results, goal=0.5, where="two hosts, ")


def train_backend(options):
    """What hvd and Gloo add to DDP and FSDP2, beyond their cost on PyTorch's fake back end."""
    targets = []
    for library, wrapper in {"ddp": "DDP", "fsdp": "FSDP2"}.items():
        fake, ours, gloo = (steps_of(library + end, options) for end in ("-fake", "-hvd", ""))
        results = {"fake": fake, "hvd": ours, "Gloo": gloo}
        show_added_time(options, None, {f"{wrapper} on {x}": it for x, it in results.items()})
        for model in options.models:
            base = fake[model]["added"]
            share = (ours[model]["added"] - base) / (gloo[model]["added"] - base)
            what = f"{model}: time that hvd adds to {wrapper}'s own, over that of Gloo"
            targets.append(Target(what, share, at_most=0.25))
    return targets


def tensorflow(options):
    """The same for TensorFlow and Keras, beside MultiWorkerMirroredStrategy."""

    def measure(*arguments):
        script = "train_tensorflow.py"
        return under("hvdrun", options.ranks, script, *arguments, KERAS_BACKEND="tensorflow")

    results = {
        "hvd's tape": measure("tape"),
        "hvd's Keras optimizer": measure("keras"),
        "MultiWorkerMirroredStrategy": measure("mirrored"),
    }
    return added_time(options, "tensorflow", results, goal=0.5)


def resources(options):
    """Launch time, idle CPU and memory."""
    result = under("hvdrun", options.ranks, "resources.py")
    goals = {
        "launch_s": ("seconds from launch to the first allreduce, less PyTorch's import", 0.5),
        "idle_percent": ("percent of a core that an idle job uses", 1),
        "extra_mib_per_rank": ("MiB of extra memory per rank, with a 512 MiB model", 64),
        "growth_mib": ("MiB of growth over 20,000 steps", 1),
    }
    return [Target(what, result[key], at_most=goal) for key, (what, goal) in goals.items()]
