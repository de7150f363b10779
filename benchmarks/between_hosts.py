"""Benchmarks between network namespaces whose links are limited to 1 Gbit/s. They need root."""

import contextlib
import os
import sys

from one_host import COLOURS, LABELS, NAMES, SIZES
from report import HERE, TIME_LIMIT, Target, duration, json_in, print_table, save_plot

sys.path.insert(0, str(HERE.parent / "tests"))
from harness import Cluster, start_command  # noqa: E402

BITS_PER_MICROSECOND = 1000
# The ranks on each host.
LAYOUTS = {"2 hosts of 2": (2, 2), "4 hosts of 1": (1, 1, 1, 1)}
MODELS = {"resnet50": 7, "transformer": 9}  # How many steps of each model are timed.


def slow_cluster(slots):
    if os.geteuid() != 0:
        sys.exit("The benchmarks between hosts make network namespaces, which needs root.")
    return Cluster(len(slots), rate=f"{BITS_PER_MICROSECOND}mbit")


def under_hvdrun(cluster, slots, script, *arguments, **env):
    hosts = cluster.host_list(*slots)
    result = cluster.run(HERE / script, *arguments, hosts=hosts, env=env, timeout=TIME_LIMIT)
    return json_in(result.stdout)


def under_torch(cluster, slots, script, *arguments):
    hosts = [host for host, count in zip(cluster.hosts, slots, strict=True) for _ in range(count)]
    env = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "eth0"}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                start_command(
                    [*host.enter, sys.executable, HERE / script, *arguments],
                    env=env | {"RANK": rank, "WORLD_SIZE": len(hosts)},
                    timeout=TIME_LIMIT,
                )
            )
            for rank, host in enumerate(hosts)
        ]
        return json_in("".join(rank.wait().stdout for rank in ranks))


def wire_time(size, hosts):
    """In any allreduce, some host sends at least 2 (hosts - 1) / hosts times the tensor."""
    return int(size.removesuffix("KiB")) * 8192 * 2 * (hosts - 1) / hosts / BITS_PER_MICROSECOND


def allreduce(options):
    """The time of an allreduce between hosts on 1 Gbit/s links, by size."""
    targets = []
    for layout, slots in LAYOUTS.items():
        with slow_cluster(slots) as cluster:
            ours = under_hvdrun(cluster, slots, "allreduce.py", "horovod")
            theirs = under_torch(cluster, slots, "allreduce.py", "gloo")
        wire = {size: wire_time(size, len(slots)) for size in SIZES}
        times = {"hvd": ours, NAMES["gloo"]: theirs, "the wire": wire}
        rows = [
            [name, *(duration(best[case]) if case in best else "" for case in LABELS)]
            for name, best in times.items()
        ]
        print_table([f"allreduce, {layout}", *LABELS.values()], rows)
        if options.plots:
            path = options.plots / f"allreduce-{layout.replace(' ', '-')}.svg"
            save_plot(path, lambda axes, times=times, layout=layout: draw(axes, times, layout))

        share = wire[SIZES[-1]] / ours[SIZES[-1]]
        targets.append(Target(f"{layout}, 64 MiB: share of the wire's limit", share, at_least=0.95))
        for case, label in LABELS.items():
            what = f"{layout}, {label}: times faster than {NAMES['gloo']}"
            goal = 4 if (slots, case) == ((2, 2), "1KiB") else 1
            targets.append(Target(what, theirs[case] / ours[case], at_least=goal))
    return targets


def draw(axes, times, layout):
    kib = [int(size.removesuffix("KiB")) for size in SIZES]
    for (name, best), colour in zip(times.items(), ["hvd", "gloo", "limit"], strict=True):
        style = {"linestyle": "--"} if colour == "limit" else {"marker": "o"}
        axes.loglog(kib, [best[x] for x in SIZES], label=name, color=COLOURS[colour], **style)
    axes.minorticks_off()
    axes.set_xticks(kib, [LABELS[size] for size in SIZES])
    axes.yaxis.set_major_formatter(lambda value, _: duration(value))
    axes.set_title(f"Time of a float32 allreduce among {layout}, at 1 Gbit/s")


def train(options):
    """The time of a training step between hosts on 1 Gbit/s links, beside DDP."""
    models = [f"{name}:{steps}" for name, steps in MODELS.items()]
    targets = []
    for layout, slots in LAYOUTS.items():
        with slow_cluster(slots) as cluster:
            ours = under_hvdrun(cluster, slots, "train.py", "horovod", *models)
            theirs = under_torch(cluster, slots, "train.py", "ddp", *models)
        results = {"hvd": ours, "DDP on Gloo": theirs}
        rows = [
            [name, *("{local} + {added}".format(**result[model]) for model in MODELS)]
            for name, result in results.items()
        ]
        print_table([f"ms of a step alone + added, {layout}", *MODELS], rows)
        for model in MODELS:
            what = f"{layout}, {model}: time that hvd adds, over that of DDP"
            targets.append(Target(what, ours[model]["added"] / theirs[model]["added"], at_most=1))
    return targets
