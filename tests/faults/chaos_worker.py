"""chaos_worker.py FOLDER: an elastic job that checks every sum, and logs each start and commit.

Signals make it misbehave, and so does the file `bug`. With $CHAOS_SETS it has a process set, and
with $CHAOS_DDP its gradient is DDP's.
"""

import hashlib
import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
from plain_rank import add_up, start_sum

from horovod.common import basics as hvd
from horovod.common import elastic
from horovod.common.arrays import Collective
from horovod.common.constants import ALLREDUCE
from horovod.common.guards.findings import findings
from horovod.common.guards.guard import guards
from horovod.common.guards.parameters import Parameters, Subject
from horovod.common.objects import broadcast_object
from horovod.common.runtime import runtime

FOLDER = Path(sys.argv[1])
# From one element to several chunks, so that faults land in every path.
LENGTHS = [1, 64, 5000, 300_000]
WEIGHTS = 1000
STEPS_PER_COMMIT = 3
STEP_SECONDS = 0.02
ORDERS = {signal.SIGRTMIN + i: name for i, name in enumerate(["corrupt", "nan", "slow"])}
SETS = [hvd.ProcessSet([0, 1])] if os.environ.get("CHAOS_SETS") else []
orders = set()


class Bug(Exception):
    pass


class State(elastic.ObjectState):
    def sync(self):
        super().sync()
        if take("corrupted"):
            log("mended")


def log(event, **details):
    place = {"host": os.environ["HOROVOD_HOSTNAME"], "job": os.environ["HVD_JOB_ID"]}
    entry = dict(details, event=event, pid=os.getpid(), at=time.monotonic(), **place)
    with open(FOLDER / "log", "a") as file:  # One short append is atomic.
        file.write(json.dumps(entry) + "\n")


def log_state(event, state):
    digest = hashlib.sha1(state.weights["a"].tobytes() + state.weights["b"].tobytes()).hexdigest()
    place = {"generation": runtime.topology.generation, "size": hvd.size()}
    corrupt, may_spread = "corrupted" in orders, not findings.is_outvoted
    log(event, step=state.step, digest=digest, corrupt=corrupt, may_spread=may_spread, **place)


def take(order):
    return order in orders and not orders.discard(order)


def check_sums(step):
    lengths = LENGTHS if step % 4 == 0 else LENGTHS[:-1]
    patterns = [(np.arange(length, dtype=np.float32) + step % 251) for length in lengths]
    sums = [pattern * (hvd.rank() + 1) for pattern in patterns]
    shuffled = random.sample(sums, len(sums))
    runtime.session.wait_all([start_sum(values, f"gradient.{len(values)}") for values in shuffled])
    for pattern, total in zip(patterns, sums, strict=True):
        expected = pattern.astype(np.float64) * (hvd.size() * (hvd.size() + 1) // 2)
        assert np.allclose(total, expected, rtol=1e-6, atol=0), f"a wrong sum of {len(total)}"
    for pair in filter(hvd.ProcessSet.included, SETS):
        (mean,) = Collective(ALLREDUCE, "pair", pair).on_arrays([np.array([hvd.rank() + 1.0])])
        assert mean == 1.5, "a wrong mean of a process set"


def step(state, reduce):
    if hvd.rank() == 1 and (FOLDER / "bug").exists():
        raise Bug("on rank 1")
    began = time.monotonic()
    check_sums(state.step)
    # Noise makes a step that is taken twice differ, and rounding shows any replica that strays.
    noise = np.random.default_rng().random(WEIGHTS)
    if "nan" in orders:  # Until it is named, since a failure may undo the step.
        noise[0] = np.nan
    noise = reduce(noise)
    weights = list(state.weights.values())
    subject = Subject(list(state.weights), [WEIGHTS] * 2)
    guards.find(hvd.global_process_set, "chaos", lambda: subject).step(
        Parameters(weights.__getitem__)
    )
    for each in weights:
        each += noise
    if take("corrupt"):
        orders.add("corrupted")
        weights[1][random.randrange(WEIGHTS)] += 1
    state.step += 1
    time.sleep(STEP_SECONDS)
    if "slow" in orders:
        time.sleep(2 * (time.monotonic() - began))


def train(state, reduce):
    log_state("start", state)
    while not add_up(np.array([(FOLDER / "stop").exists()]), "stop")[0]:
        if findings.non_finite:
            findings.non_finite = 0
            orders.discard("nan")
            log("named")
        for _ in range(STEPS_PER_COMMIT):
            step(state, reduce)
        log_state("saving", state)
        state.commit()
        if np.isfinite(state.weights["a"]).all():
            log_state("commit", state)
        else:
            state.restore()
            log_state("restore", state)


def with_ddp():
    """Returns the decorator, and a reduction by a DDP that is made once."""
    import torch

    import horovod.torch

    torch.distributed.init_process_group("hvd")
    layer = torch.nn.Linear(WEIGHTS, 1, bias=False, dtype=torch.float64)
    wrapper = torch.nn.parallel.DistributedDataParallel(layer)

    def reduce(noise):
        layer.zero_grad()
        wrapper(torch.from_numpy(noise)).sum().backward()
        mean = layer.weight.grad[0].numpy()
        expected = add_up(noise, "noise") / hvd.size()
        assert np.allclose(mean, expected, equal_nan=True), "a wrong mean from DDP"
        return mean

    return horovod.torch.elastic.run, reduce


if __name__ == "__main__":
    for number in ORDERS:
        signal.signal(number, lambda number, _: orders.add(ORDERS[number]))
    try:
        if uses_ddp := os.environ.get("CHAOS_DDP"):
            import horovod.torch  # noqa: F401 (It is slow, so it comes before init().)
        hvd.init(process_sets=SETS)
        guards.prepare()
        run, reduce = with_ddp() if uses_ddp else (elastic.run, lambda it: add_up(it, "noise"))
        weights = {name: np.zeros(WEIGHTS) for name in "ab"}
        run(train)(State(broadcast_object, hvd.rank, step=0, weights=weights), reduce)
    # On a host that is being killed, the reader of our output may go first.
    except (hvd.HorovodInternalError, BrokenPipeError) as error:
        sys.exit(f"dismissed: {error}")
    except Bug:
        raise
    except Exception as error:
        # That is right once all the others have been killed.
        if "held the job's state was lost" not in str(error):
            log("error", text=traceback.format_exc())
        raise
