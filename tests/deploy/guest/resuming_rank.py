"""Counts steps. A job that has not resumed goes on for ever, and one that has takes three more."""

import time

import numpy as np

from horovod.common import basics as hvd
from horovod.common import elastic
from horovod.common.objects import broadcast_object


@elastic.run
def train(state):
    first = state.step
    assert state.weights.tolist() == [first] * 9
    while not first or state.step < first + 3:
        state.step += 1
        state.weights += 1
        state.commit()
        print(f"rank {hvd.rank()} has committed {state.step}", flush=True)
        time.sleep(0.5)
    print(f"rank {hvd.rank()} resumed at {first}", flush=True)


hvd.init()
train(elastic.ObjectState(broadcast_object, hvd.rank, step=0, weights=np.zeros(9)))
