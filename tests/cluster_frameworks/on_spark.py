"""A Spark program. Prints the name of each check that has passed."""

import io
import os
import sys
import time

import pyspark
import pytest

import horovod.spark
from horovod.common import basics as hvd
from horovod.common import elastic
from horovod.common.objects import allgather_object, broadcast_object
from horovod.spark.task import get_available_devices


def work(word, ending):
    hvd.init()
    print("out", hvd.rank())
    print("err", file=sys.stderr, end="")
    return hvd.rank(), allgather_object(hvd.local_rank()), word + ending + os.environ["COLOUR"]


def results_and_output():
    out, err = io.StringIO(), io.StringIO()
    results = horovod.spark.run(
        work, ["a"], {"ending": "b"}, env={"COLOUR": "c"}, stdout=out, stderr=err
    )
    assert results == [(rank, [0, 1, 2], "abc") for rank in range(3)]
    assert sorted(out.getvalue().splitlines()) == [f"[{r}]<stdout>:out {r}" for r in range(3)]
    assert "[2]<stderr>:err\n" in err.getvalue()


def failure():
    def divide():
        hvd.init()
        allgather_object(1 / (1 - hvd.rank()))

    with pytest.raises(RuntimeError, match="rank 1 on host .*(?s:.*)ZeroDivisionError"):
        horovod.spark.run(divide, num_proc=2)


def too_large():
    with pytest.raises(TimeoutError, match="a free slot for each rank"):
        horovod.spark.run(print, num_proc=4, start_timeout=1)


def encrypted():
    def talk():
        hvd.init()
        print(allgather_object(os.environ["HVD_ENCRYPT"]))

    out = io.StringIO()
    horovod.spark.run(talk, num_proc=2, stdout=out, encrypt=True)
    assert out.getvalue().count("['1', '1']") == 2


def again():
    assert horovod.spark.run(lambda: (hvd.init(), hvd.size())[1], num_proc=2) == [2, 2]


def survive(leave):
    @elastic.run
    def train(state):
        while state.step < 5 or hvd.size() < 2:
            state.step += 1
            state.commit()
            if state.step == 3 and os.environ["HVD_WORKER_ID"] == "0":
                leave()
            time.sleep(0.05)
        return os.environ["HVD_WORKER_ID"], state.step, get_available_devices()

    hvd.init()
    return train(elastic.ObjectState(broadcast_object, hvd.rank, step=0))


def elastic_replaced():
    # The rank dies, raises, or goes with its task, as when an executor is lost.
    for leave in (lambda: os.kill(os.getpid(), 9), lambda: 1 / 0, lambda: os.kill(os.getppid(), 9)):
        first, second = horovod.spark.run_elastic(survive, [leave], num_proc=2, min_num_proc=1)
        assert (first[0], second[0]) == ("1", "2") and first[1:] == second[1:] == (first[1], [])


def elastic_limits():
    few = horovod.spark.run_elastic(lambda: (hvd.init(), 1)[1], num_proc=3, max_num_proc=12)
    assert few == [1] * 3  # The other tasks never found a slot.
    with pytest.raises(RuntimeError, match="the job failed(?s:.*)ZeroDivisionError"):
        horovod.spark.run_elastic(lambda: (hvd.init(), 1 / 0), num_proc=2)
    with pytest.raises(TimeoutError, match="a free slot for each rank"):
        horovod.spark.run_elastic(print, num_proc=4, start_timeout=1)
    with pytest.raises(ValueError, match="from min_num_proc to max_num_proc"):
        horovod.spark.run_elastic(print, num_proc=1, min_num_proc=2)


if __name__ == "__main__":
    settings = pyspark.SparkConf().setMaster("local[3]").set("spark.ui.enabled", "false")
    with pyspark.SparkContext(conf=settings):
        for check in (
            results_and_output,
            failure,
            too_large,
            encrypted,
            elastic_replaced,
            elastic_limits,
            again,
        ):
            check()
            print("passed", check.__name__)
