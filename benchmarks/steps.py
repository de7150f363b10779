"""Times training steps under hvdrun, to compare settings.

    HOROVOD_TIMELINE=DYNAMIC hvdrun -np 2 python steps.py timeline MODEL ROUNDS
    hvdrun -np 2 -H a:1,b:1 python steps.py autotune MODEL ROUNDS

The two settings take turns, so that both see the same machine. Rank 0 prints one JSON line: for
each, the median time of a step in milliseconds in each round.
"""

import csv
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import train

import horovod.torch as hvd

VARIABLES = {
    "HOROVOD_FUSION_THRESHOLD": "fusion_threshold_bytes",
    "HVD_CHUNK_BYTES": "chunk_bytes",
    "HVD_TREE_THRESHOLD_BYTES": "tree_threshold_bytes",
}
STEPS_PER_ROUND, STEPS_PER_SAMPLE = 10, 3


def start(name, **env):
    """Returns a function that takes steps."""
    hvd.shutdown()
    for variable in [*VARIABLES, "HOROVOD_AUTOTUNE"]:
        os.environ.pop(variable, None)
    os.environ.update(env)
    hvd.init()
    torch.manual_seed(0)
    model, shape = train.MODELS[name]()
    optimizer = hvd.DistributedOptimizer(train.sgd(model), model.named_parameters())
    batch = torch.randn(shape)

    def median_step(count=STEPS_PER_ROUND):
        times = [train.step_ms(model, optimizer, batch) for _ in range(train.WARMUP + count)]
        return statistics.median(times[train.WARMUP :])

    return median_step


def timeline(name, rounds, folder):
    median_step, result = start(name), {"without": [], "with": []}
    for _ in range(rounds):
        result["without"].append(median_step())
        hvd.start_timeline(folder / "timeline.json")
        result["with"].append(median_step())
        hvd.stop_timeline()
    return result


def autotune(name, rounds, folder):
    log = folder / "autotune.csv"
    median_step = start(
        name,
        HOROVOD_AUTOTUNE="1",
        HOROVOD_AUTOTUNE_LOG=str(log),
        HOROVOD_AUTOTUNE_WARMUP_SAMPLES="1",
        HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE=str(STEPS_PER_SAMPLE),
    )
    median_step(21 * (STEPS_PER_SAMPLE + 1))
    *_, best = hvd.broadcast_object(hvd.rank() == 0 and list(csv.DictReader(log.open())))
    if best["sample"] != "best":
        sys.exit("the autotuner has not finished")
    tuned = {variable: best[column] for variable, column in VARIABLES.items()}
    result = {"defaults": [], "tuned": [], "settings": [int(value) for value in tuned.values()]}
    for _ in range(rounds):
        result["defaults"].append(start(name)())
        result["tuned"].append(start(name, **tuned)())
    return result


def main():
    torch.set_num_threads(1)
    compare = {"timeline": timeline, "autotune": autotune}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        result = compare(sys.argv[2], int(sys.argv[3]), Path(folder))
    if hvd.rank() == 0:
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
