"""Elastic jobs on Ray. Ray decides where workers run, and hvdrun's policy decides all the rest."""

import collections
import contextlib
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import ray

from horovod.ray.discovery import RayHostDiscovery, TestDiscovery
from horovod.ray.worker import Callbacks, Mailbox, Settings, encryption_variables, make_actor
from horovod.runner.hvdrun import JobFailed, check_outcome, text_of
from horovod.runner.rendezvous import Steering, interface_variables, variables_by_worker

__all__ = ["ElasticRayExecutor", "RayHostDiscovery", "TestDiscovery"]
_DISCOVERY_SECONDS = 1


@dataclasses.dataclass
class ElasticSettings(Settings):
    min_workers: int = 1
    max_workers: int | None = None
    reset_limit: int | None = None
    cooldown: float = 0
    elastic_timeout: int = 600
    # Has find_available_hosts_and_slots(). It counts only with override_discovery=False.
    discovery: Any = None


def _work(fn: Callable[[Any], Any], executable: tuple[Any, ...], _: Any) -> tuple[int, Any] | None:
    """The worker's final rank and its result, or None if it exited with 0, as on retiring."""
    from horovod.common import basics

    kind, args, kwargs = executable
    try:
        value = fn(kind(*args or (), **kwargs or {}) if kind else None)
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"the function called exit({stop.code!r})") from None
        return None
    basics.shutdown()
    return int(os.environ["HOROVOD_RANK"]), value


class ElasticPool:
    """Asks Ray for actors, offers them to the policy, and starts and stops them as it says."""

    def __init__(
        self, settings: ElasticSettings, cpus: float, gpus: float, discovery: Any = None
    ) -> None:
        if settings.max_workers is not None and settings.max_workers < settings.min_workers:
            raise ValueError("the most workers must be at least the fewest")
        self._settings, self._cpus, self._gpus = settings, cpus, gpus
        self._executable: tuple[Any, ...] = (None, None, None)
        self._variables: dict[str, Any] = {}
        self._candidates: dict[Any, Any] = {}  # Actors, by the call that ends once they are up.
        self._actors: dict[int, Any] = {}  # Those that were offered, by worker.
        self._running: dict[Any, int] = {}  # Workers, by the call that runs the function.
        self._offered = 0  # How many actors this job has had, which is the next worker's id.
        self._discovery = discovery
        self._listed: tuple[float, dict[str, int]] | None = None  # When, and what.
        self._hosts: dict[Any, str] = {}  # With a discovery: each actor's node.

    def start(self, executable: tuple[Any, ...], variables: Mapping[str, Any]) -> None:
        self._executable = executable
        self._variables = interface_variables(self._settings.nics) | dict(variables)
        self._gather()

    def execute(self, fn: Callable[[Any], Any], mailbox: Mailbox) -> list[Any]:
        """One job, with workers of its own. An exception in `fn` ends it."""
        settings = self._settings
        work = functools.partial(_work, fn, self._executable)
        try:
            self._gather()
            job = Steering(
                ray.util.get_node_ip_address(),
                min_size=settings.min_workers,
                max_size=settings.max_workers or None,
                reset_limit=settings.reset_limit,
                elastic_timeout=settings.elastic_timeout,
                cooldown=settings.cooldown,
            )
            with contextlib.closing(job):
                results = self._follow(job, work, mailbox)
        except JobFailed as failure:
            raise RuntimeError(f"the job failed: {failure}") from None
        finally:
            self.shutdown()
        return [value for _, value in sorted(results, key=lambda result: result[0])]

    def shutdown(self) -> None:
        for actor in [*self._candidates.values(), *self._actors.values()]:
            ray.kill(actor)
        self._candidates, self._actors, self._running, self._offered = {}, {}, {}, 0
        self._hosts = {}

    def _follow(
        self, job: Steering, work: Callable[..., Any], mailbox: Mailbox
    ) -> list[tuple[int, Any]]:
        """Carries out the policy's orders until the job is over. Returns ranks with results."""
        results: list[tuple[int, Any]] = []
        wanted = 0  # The policy says anew how many workers it wants after each that ends.
        while True:
            for order in job.orders():
                if "outcome" in order:
                    check_outcome(order["outcome"])
                    return results
                if "wanted" in order:
                    wanted = order["wanted"]
                elif "say" in order:
                    print(f"hvd: {text_of(order['say'])}", file=sys.stderr)
                elif "stop" in order:
                    self._stop(order["stop"]["workers"])
                else:
                    # Each time, since the cluster may have grown beyond one machine.
                    common = self._variables | encryption_variables(self._settings, self._variables)
                    for worker, own in variables_by_worker(order["start"]).items():
                        actor = self._actors[worker]
                        actor.update_env_vars.remote(job.variables | own | common)
                        self._running[actor.execute.remote(work, mailbox.queue)] = worker
            self._leave_unlisted_hosts(job)
            self._offer(job)
            if wanted:
                self._recruit()
            for call in mailbox.wait(self._running):
                self._collect(job, call, results)
                wanted = 0

    def _slots(self) -> dict[str, int]:
        if self._listed is None or time.monotonic() > self._listed[0] + _DISCOVERY_SECONDS:
            discovery = self._discovery or RayHostDiscovery(True, self._cpus, self._gpus)
            self._listed = time.monotonic(), discovery.find_available_hosts_and_slots()
        return self._listed[1]

    def _capacity(self) -> int:
        return sum(self._slots().values())

    def _recruit(self) -> None:
        """Actors that do not fit yet wait in Ray's queue, where its autoscaler sees them."""
        most = self._settings.max_workers or max(self._capacity(), self._settings.min_workers)
        count = max(most - len(self._actors) - len(self._candidates), 0)
        if self._discovery is None:
            hosts: list[Any] = [None] * count
        else:
            used = map(self._hosts.get, [*self._actors.values(), *self._candidates.values()])
            free = collections.Counter(self._slots()) - collections.Counter[Any](used)
            hosts = list(free.elements())[:count]
        for host in hosts:
            resources = {f"node:{host}": 0.001} if host else {}
            actor = make_actor(self._cpus, self._gpus, resources=resources)
            self._candidates[actor.describe.remote()] = actor
            if host:
                self._hosts[actor] = host

    def _leave_unlisted_hosts(self, job: Steering) -> None:
        gone = {actor for actor, host in self._hosts.items() if host not in self._slots()}
        for call in [call for call, actor in self._candidates.items() if actor in gone]:
            ray.kill(self._candidates.pop(call))
        for worker in [worker for worker, actor in self._actors.items() if actor in gone]:
            job.tell(died=worker)
            self._stop([worker])
        self._hosts = {actor: host for actor, host in self._hosts.items() if actor not in gone}

    def _gather(self) -> None:
        fewest, timeout = self._settings.min_workers, self._settings.elastic_timeout
        deadline = time.monotonic() + timeout
        self._recruit()
        while len(self._candidates) < fewest and time.monotonic() < deadline:  # With a discovery.
            time.sleep(_DISCOVERY_SECONDS)
            self._recruit()
        calls = list(self._candidates)
        ready = (
            ray.wait(calls, num_returns=fewest, timeout=timeout)[0] if calls[fewest - 1 :] else []
        )
        if len(ready) < fewest:
            raise TimeoutError(f"Ray started only {len(ready)} of the {fewest} workers needed")
        likely = max(min(len(calls), self._capacity()), fewest)
        ray.wait(calls, num_returns=likely, timeout=self._settings.timeout_s)

    def _offer(self, job: Steering) -> None:
        """Offers the policy the actors that have come up."""
        if not self._candidates:
            return
        ready, _ = ray.wait(list(self._candidates), num_returns=len(self._candidates), timeout=0)
        seats = {}
        for call in ready:
            actor = self._candidates.pop(call)
            with contextlib.suppress(ray.exceptions.RayActorError):
                seats[self._offered] = ray.get(call)
                self._actors[self._offered] = actor
                self._offered += 1
        if seats:
            job.offer(seats)

    def _stop(self, workers: Collection[int]) -> None:
        self._running = {call: it for call, it in self._running.items() if it not in workers}
        for worker in self._actors.keys() & workers:
            ray.kill(self._actors.pop(worker))

    def _collect(self, job: Steering, call: Any, results: list[tuple[int, Any]]) -> None:
        worker = self._running[call]
        try:
            if result := ray.get(call):
                results.append(result)
                job.tell(returned=worker)
            else:
                job.tell(withdrew=worker)
        except ray.exceptions.RayActorError:
            job.tell(died=worker)
        finally:
            self._stop([worker])


class ElasticRayExecutor:
    """The older spelling of RayExecutor(min_workers=...)."""

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: int = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> ElasticSettings:
        return ElasticSettings(
            timeout_s,
            nics=nics,
            encrypt=kwargs.get("encrypt"),
            min_workers=min_np or min_num_proc,
            max_workers=max_np or max_num_proc,
            reset_limit=reset_limit,
            cooldown=(kwargs.get("cooldown_range") or [0])[0],
            elastic_timeout=elastic_timeout,
            discovery=kwargs.get("discovery"),
        )

    def __init__(
        self,
        settings: ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, Any] | None = None,
        override_discovery: bool = True,
    ) -> None:
        if gpus_per_slot and not use_gpu:
            raise ValueError("gpus_per_slot needs use_gpu=True")
        gpus = (gpus_per_slot or 1) if use_gpu else 0
        discovery = None if override_discovery else settings.discovery
        self._pool = ElasticPool(settings, cpus_per_slot, gpus, discovery)
        self._variables = env_vars or {}

    def start(self) -> None:
        self._pool.start((None, None, None), self._variables)

    def run(self, worker_fn: Callable[[], Any], callbacks: Callbacks = None) -> list[Any]:
        return self._pool.execute(lambda _: worker_fn(), Mailbox(callbacks))
