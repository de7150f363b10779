"""A Ray program on a cluster of two nodes. Prints the name of each check that has passed."""

import os
import sys
import time

import pytest
import ray
from ray.cluster_utils import Cluster

from horovod.common import basics as hvd
from horovod.common import elastic
from horovod.common.objects import allgather_object, broadcast_object
from horovod.ray import BaseHorovodWorker, ElasticRayExecutor, RayExecutor, ray_logger
from horovod.ray.elastic import RayHostDiscovery, TestDiscovery
from horovod.ray.runner import Coordinator

SETTINGS = RayExecutor.create_settings(timeout_s=60)


def place(word="", ending=""):
    hvd.init()
    ray_logger.log({"rank": hvd.rank()})
    return allgather_object(hvd.rank()), hvd.local_rank(), hvd.cross_rank(), word + ending


class Trainer:
    def __init__(self, rate):
        hvd.init()
        self.rate = rate * hvd.size()


def static():
    settings = RayExecutor.create_settings(encrypt=True)
    executor = RayExecutor(settings, num_hosts=2, num_workers_per_host=2, use_gpu=True)
    executor.start(Trainer, [0.5], extra_env_vars={"COLOUR": "red"})
    logged = []
    assert executor.run(place, ["a"], {"ending": "b"}, callbacks=[logged.append]) == [
        ([0, 1, 2, 3], rank % 2, rank // 2, "ab") for rank in range(4)
    ]
    assert sorted(item["rank"] for item in logged) == [0, 1, 2, 3]
    assert (
        executor.execute(lambda trainer: (trainer.rate, os.environ["COLOUR"])) == [(2, "red")] * 4
    )
    assert executor.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"]) == ["0,1"] * 4
    assert executor.run(lambda: os.environ["HVD_ENCRYPT"]) == ["1"] * 4
    assert executor.execute_single(lambda _: hvd.rank()) == 0
    assert ray.get(executor.run_remote(lambda: hvd.rank())) == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        executor.run(lambda: allgather_object(1 / (3 - hvd.rank())))
    executor.shutdown()


def too_large():
    settings = RayExecutor.create_settings(placement_group_timeout_s=1)
    with pytest.raises(TimeoutError, match="room for 5 times"):
        RayExecutor(settings, num_workers=5).start()
    with pytest.raises(ValueError, match="give one of"):
        RayExecutor(settings, num_workers=1, num_hosts=1)


def coordinator():
    workers = [ray.remote(BaseHorovodWorker).remote(rank, 2) for rank in range(2)]
    meeting = Coordinator(SETTINGS)
    for rank, worker in enumerate(workers):
        meeting.register("name", ray.get(worker.node_id.remote()), rank)
    shared = meeting.establish_rendezvous()
    for rank, own in meeting.finalize_registration().items():
        workers[rank].update_env_vars.remote(own | shared)
    results = ray.get([worker.execute.remote(lambda _: place()[0]) for worker in workers])
    assert results == [[0, 1]] * 2


def survive(leave):
    @elastic.run
    def train(state):
        while state.step < 5 or hvd.size() < 2:
            state.step += 1
            state.commit()
            if state.step == 3 and os.environ["HVD_WORKER_ID"] == "0":
                leave()
            time.sleep(0.05)
        return os.environ["HVD_WORKER_ID"], state.step

    hvd.init()
    return train(elastic.ObjectState(broadcast_object, hvd.rank, step=0))


def replaced():
    for leave in (lambda: os.kill(os.getpid(), 9), sys.exit):
        executor = RayExecutor(SETTINGS, min_workers=1, max_workers=2)
        executor.start()
        (first, steps), (second, same_steps) = executor.run(survive, [leave])
        assert (first < second, steps) == (True, same_steps) and "0" not in (first, second)
        executor.shutdown()


def all_lost():
    executor = RayExecutor(SETTINGS, min_workers=1, max_workers=1)
    executor.start()
    with pytest.raises(RuntimeError, match=r"the job failed: rank 0 on host \S+ has ended"):
        executor.run(lambda: (hvd.init(), os.kill(os.getpid(), 9)))


def older_elastic():
    executor = ElasticRayExecutor(ElasticRayExecutor.create_settings(min_np=2, max_np=2))
    executor.start()
    assert executor.run(lambda: place()[0]) == [[0, 1]] * 2


def discovery():
    [(host, slots)] = RayHostDiscovery(cpus_per_slot=2).find_available_hosts_and_slots().items()
    assert slots == 2  # Both nodes are on this machine.
    fickle = TestDiscovery(0, 1, change_frequency_s=0, verbose=False)
    assert [fickle.find_available_hosts_and_slots() for _ in range(2)] == [{}, {host: 4}]
    settings = ElasticRayExecutor.create_settings(min_np=1, max_np=4)
    settings.discovery = RayHostDiscovery(cpus_per_slot=2)
    executor = ElasticRayExecutor(settings, override_discovery=False)
    executor.start()
    assert executor.run(lambda: place()[0]) == [[0, 1]] * 2

    settings.discovery = TestDiscovery(0, 1, 8, cpus_per_slot=2)
    executor = ElasticRayExecutor(settings, override_discovery=False)
    executor.start()
    with pytest.raises(RuntimeError, match="has ended"):  # Its only host is dropped.
        executor.run(lambda: (hvd.init(), time.sleep(600)))


if __name__ == "__main__":
    node = {"num_cpus": 2, "num_gpus": 2, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    ray.init(cluster.address)
    for check in (static, too_large, coordinator, replaced, all_lost, older_elastic, discovery):
        check()
        print("passed", check.__name__)
    ray.shutdown()
    cluster.shutdown()
