"""What it costs to be ready for faults, and what faults then cost."""

import sys
import tempfile

from report import HERE, Target, duration, json_of, print_table, under

MODELS = ["wide", "deep", "transformer"]


def guards(options):
    """The time that the guards add to a step."""
    cases = {f"PyTorch, {name}": ("torch", name) for name in MODELS}
    cases |= {"TensorFlow": ("tensorflow",), "JAX": ("jax",)}
    rows, targets = [], []
    for label, arguments in cases.items():
        found = under("hvdrun", options.ranks, "guarded.py", *arguments)
        share = 100 * found["added"] / found["step"]
        rows.append(
            [
                label,
                duration(found["step"] * 1e6),
                f"{found['added'] * 1e6:.0f} µs",
                f"{share:.2f}%",
            ]
        )
        targets.append(Target(f"guards, {label} (% of a step)", share, at_most=0.5))
    print_table(["", "a step", "the guards add", ""], rows)
    return targets


def commits(options):
    """The time and memory of commit(), with and without a state folder."""
    rows, targets = [], []
    for name in MODELS:
        plain = under("hvdrun", options.ranks, "guarded.py", "commit", name)
        with tempfile.TemporaryDirectory() as folder:
            settings = {"HVD_STATE_DIR": folder, "HVD_STATE_INTERVAL": "1"}
            durable = under("hvdrun", options.ranks, "guarded.py", "commit", name, **settings)
        rows.append([name, duration(plain["plain"] * 1e6)])
        for label, found in [("commit", plain), ("commit with a folder", durable)]:
            ratio = found["commit"] / found["plain"]
            rows[-1] += [f"{ratio:.2f}", f"{found['copies']:.2f}"]
            targets.append(Target(f"{label}, {name} (over a plain copy)", ratio, at_most=1.2))
    header = ["with AdamW", "a plain copy", "commit() over that", "peak, in copies"]
    print_table([*header, "with a folder: time", "peak"], rows)
    return targets


def throughput(options):
    """The throughput that a job keeps if a rank is killed every 30 s."""
    rows, targets = [], []
    for label, flags in [("with a spare", ["--spares", 1]), ("without", ["--min-np", 1])]:
        words = ["hvdrun", "-np", options.ranks, "--max-restarts", 9, *flags, sys.executable]
        found = json_of(*words, HERE / "killed_job.py", 20, 30, 2)
        kept = found["killed"] / found["quiet"]
        rows.append([label, f"{found['quiet']:.0f}", f"{found['killed']:.0f}", f"{kept:.1%}"])
        targets.append(Target(f"throughput under kills, {label}", kept, at_least=0.95))
    print_table(["samples a second", "undisturbed", "a kill every 30 s", "kept"], rows)
    return targets
