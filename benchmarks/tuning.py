"""What compression saves, what the timeline costs, and what autotuning gains."""

from statistics import mean, median

from between_hosts import slow_cluster, under_hvdrun
from report import Target, print_table, under

SEEDS = 3


def compression(options):
    """Bytes sent and accuracy on the digits example, on 2 hosts."""
    slots = (1, 1)
    with slow_cluster(slots) as cluster:

        def digits(*methods, **env):
            return under_hvdrun(cluster, slots, "digits.py", SEEDS, *methods, **env)

        plain = digits("optimizer", "powersgd", "diloco")
        results = {"none": plain["optimizer"]}
        for name in ("fp16", "bf16", "int8"):
            results[name] = digits("optimizer", HVD_COMPRESSION=name)["optimizer"]
    results |= {"PowerSGD": plain["powersgd"], "DiLoCo": plain["diloco"]}
    exact = results["none"]
    rows = [
        [
            name,
            f"{result['bytes'] / 1e6:.2f} MB",
            f"{1 - result['bytes'] / exact['bytes']:.0%}",
            f"{mean(result['accuracy']):.1%}",
            "{:.1%} to {:.1%}".format(min(result["accuracy"]), max(result["accuracy"])),
        ]
        for name, result in results.items()
    ]
    print_table(["method", "a host sends", "saved", "accuracy", f"over {SEEDS} seeds"], rows)
    return [
        Target(
            f"{name}: points of accuracy lost",
            100 * (mean(exact["accuracy"]) - mean(result["accuracy"])),
            at_most=1,
        )
        for name, result in list(results.items())[1:]
    ]


def excess_percent(times, baselines):
    return 100 * (median(a / b for a, b in zip(times, baselines, strict=True)) - 1)


def timeline(options):
    """What a timeline adds to a training step."""
    rows, targets = [], []
    for model, rounds in {"deep": 30, "wide": 8}.items():
        result = under(
            "hvdrun", 2, "steps.py", "timeline", model, rounds, HOROVOD_TIMELINE="DYNAMIC"
        )
        cost = excess_percent(result["with"], result["without"])
        rows.append([model, f"{median(result['without']):.1f} ms", f"{cost:+.1f}%"])
        targets.append(Target(f"{model}: percent that a timeline adds", cost, at_most=2))
    print_table(["model", "a step", "with a timeline"], rows)
    return targets


def autotune(options):
    """The default settings beside the autotuner's, on 2 hosts at 1 Gbit/s."""
    rows, targets = [], []
    for model, rounds in {"deep": 3, "transformer": 1}.items():
        with slow_cluster((1, 1)) as cluster:
            result = under_hvdrun(cluster, (1, 1), "steps.py", "autotune", model, rounds)
        times = [f"{median(result[key]):.1f} ms" for key in ("defaults", "tuned")]
        rows.append([model, *times, ", ".join(f"{size >> 10}" for size in result["settings"])])
        excess = excess_percent(result["defaults"], result["tuned"])
        targets.append(Target(f"{model}: percent by which defaults are slower", excess, at_most=10))
    print_table(["model", "defaults", "tuned", "fusion, chunk and tree in KiB"], rows)
    return targets
