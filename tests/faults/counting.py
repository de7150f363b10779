"""An elastic program with no framework, and what tests do to it.

It counts steps until the file `stop` exists or $LAST_STEP has come. Its weights are a known
function of the step, so any process can tell whether a state is one that was committed.
"""

import os
import re
import signal
import time
from pathlib import Path

PROGRAM = Path(__file__)
TWO_HOSTS = "localhost:1,127.0.0.1:1"
THREE_HOSTS = "localhost:1,127.0.0.1:1,127.0.0.2:1"


def pid_of(job, rank, size, count=1):
    """Of the process that has begun training as that rank, for the `count`th time."""
    return int(job.wait_for_output(rf"begins as {rank} of {size} .* pid (\d+)", count)[count - 1])


def kill(job, rank, size, count=1):
    os.kill(pid_of(job, rank, size, count), signal.SIGKILL)


def finish(job, check=True):
    (job.folder / "stop").touch()
    return job.wait(check)


def first_steps(output):
    return [int(step) for step in re.findall(r"begins as 0 of \d+ at step (\d+)", output)]


def last_commit(output):
    return max(map(int, re.findall(r"committed (\d+)", output)))


def weights_at(step):
    import numpy as np

    count = int(os.environ.get("ELEMENTS", 1000))
    return {
        name: np.arange(count, dtype=np.float32) + step * len(name) for name in ("a", "bb", "ccc")
    }


def main():
    import numpy as np

    from horovod.common import basics as hvd
    from horovod.common import elastic
    from horovod.common.agreement import on_any_rank
    from horovod.common.objects import broadcast_object

    @elastic.run
    def train(state):
        for name, expected in weights_at(state.step).items():
            assert np.array_equal(state.weights[name], expected), f"{name} is wrong"
        place = f"local {hvd.local_rank()} on {os.environ.get('HOROVOD_HOSTNAME')}"
        print(
            f"begins as {hvd.rank()} of {hvd.size()} at step {state.step} {place} pid {os.getpid()}"
        )
        last = int(os.environ.get("LAST_STEP", 10**9))
        while state.step < last and not on_any_rank("stop", os.path.exists("stop"))[0]:
            state.step += 1
            state.weights = weights_at(state.step)
            exec(os.environ.get("IN_STEP", ""), {**globals(), "hvd": hvd, "np": np, "state": state})
            state.commit()
            if hvd.rank() == 0:
                print(f"committed {state.step}")
            time.sleep(0.01)

    exec(os.environ.get("BEFORE_INIT", ""))
    hvd.init(process_sets=eval(os.environ.get("SETS", "None")))
    train(elastic.ObjectState(broadcast_object, hvd.rank, step=0, weights=weights_at(0)))


if __name__ == "__main__":
    main()
