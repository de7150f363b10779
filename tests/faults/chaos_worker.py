"""chaos_worker.py FOLDER: an elastic job that checks every sum, and logs each start and commit."""

import hashlib
import json
import os
import random
import sys
import time
import traceback
from pathlib import Path

import numpy as np
from plain_rank import add_up, start_sum

from horovod.common import basics as hvd
from horovod.common import elastic
from horovod.common.objects import broadcast_object
from horovod.common.runtime import runtime

FOLDER = Path(sys.argv[1])
# From one element to several chunks, so that faults land in every path.
LENGTHS = [1, 64, 5000, 300_000]
STEPS_PER_COMMIT = 3
STEP_SECONDS = 0.02


def log(event, **details):
    host, now = os.environ["HOROVOD_HOSTNAME"], time.monotonic()
    with open(FOLDER / "log", "a") as file:  # One short append is atomic.
        file.write(
            json.dumps(dict(details, event=event, host=host, pid=os.getpid(), at=now)) + "\n"
        )


def log_state(event, state):
    digest = hashlib.sha1(state.weights).hexdigest()
    generation = runtime.topology.generation
    log(event, generation=generation, size=hvd.size(), step=state.step, digest=digest)


def step(state):
    lengths = LENGTHS if state.step % 4 == 0 else LENGTHS[:-1]
    patterns = [(np.arange(length, dtype=np.float32) + state.step % 251) for length in lengths]
    sums = [pattern * (hvd.rank() + 1) for pattern in patterns]
    shuffled = random.sample(sums, len(sums))
    runtime.session.wait_all([start_sum(values, f"gradient.{len(values)}") for values in shuffled])
    for pattern, total in zip(patterns, sums, strict=True):
        expected = pattern.astype(np.float64) * (hvd.size() * (hvd.size() + 1) // 2)
        assert np.allclose(total, expected, rtol=1e-6, atol=0), f"a wrong sum of {len(total)}"
    # Noise makes a step that is taken twice differ, and rounding shows any replica that strays.
    state.weights += add_up(np.random.default_rng().random(len(state.weights)), "noise")
    state.step += 1


@elastic.run
def train(state):
    log_state("start", state)
    while not add_up(np.array([(FOLDER / "stop").exists()]), "stop")[0]:
        for _ in range(STEPS_PER_COMMIT):
            step(state)
            time.sleep(STEP_SECONDS)
        state.commit()
        log_state("commit", state)


if __name__ == "__main__":
    try:
        hvd.init()
        train(elastic.ObjectState(broadcast_object, hvd.rank, step=0, weights=np.zeros(1000)))
    # On a host that is being killed, the reader of our output may go first.
    except (hvd.HorovodInternalError, BrokenPipeError) as error:
        sys.exit(f"dismissed: {error}")
    except Exception:
        log("error", text=traceback.format_exc())
        raise
