"""killed_job.py QUIET PERIOD KILLS: trains undisturbed, and then loses a rank every PERIOD seconds.

Rank 0 prints one JSON line, with the samples a second in each phase. recovery.py runs it.
"""

import json
import signal
import sys
import time

import torch
import train

import horovod.torch as hvd

SETTLING_SECONDS = 8  # The first spare has loaded by then.


def main(quiet, period, kills):
    torch.set_num_threads(1)
    hvd.init()
    model, shape = train.deep()
    optimizer = hvd.DistributedOptimizer(train.sgd(model), model.named_parameters())
    batch = torch.randn(shape)
    # Each mark is a time and the samples so far. The values are rank 0's, which is never killed.
    marks, due = (
        [],
        [SETTLING_SECONDS, *(SETTLING_SECONDS + quiet + period * i for i in range(kills + 1))],
    )
    began = time.monotonic()

    @hvd.elastic.run
    def run(state):
        while True:
            is_due = hvd.rank() == 0 and time.monotonic() - began >= due[len(marks)]
            if is_due:
                marks.append((time.monotonic(), state.samples))
            mark = hvd.broadcast_object(len(marks) * is_due)
            if mark == len(due):
                return
            if mark > 1 and hvd.rank() == hvd.size() - 1:
                signal.raise_signal(signal.SIGKILL)
            for _ in range(10):
                train.step_ms(model, optimizer, batch)
                state.samples += len(batch) * hvd.size()
            state.commit()

    run(hvd.elastic.TorchState(model, optimizer, samples=0))
    if hvd.rank() == 0:
        rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in [marks[:2], (marks[1], marks[-1])]]
        print(json.dumps(dict(zip(["quiet", "killed"], rates, strict=True))), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
