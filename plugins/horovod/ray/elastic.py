"""Elastic jobs on Ray, which decides where workers run. One that dies is asked for again."""

import contextlib
import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ray

from horovod.ray.worker import Callbacks, Mailbox, Settings, make_actor
from horovod.runner.rendezvous import Rendezvous, Seat, interface_variables, place


@dataclasses.dataclass
class ElasticSettings(Settings):
    min_workers: int = 1
    max_workers: int | None = None
    reset_limit: int | None = None
    cooldown: float = 0
    elastic_timeout: int = 600


def _work(fn: Callable[[Any], Any], executable: tuple[Any, ...], _: Any) -> tuple[int, Any] | None:
    """The last rank and the result, or None for a worker that came too late."""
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
    def __init__(self, settings: ElasticSettings, cpus: float, gpus: float) -> None:
        if settings.max_workers is not None and settings.max_workers < settings.min_workers:
            raise ValueError("the most workers must be at least the fewest")
        self._settings, self._cpus, self._gpus = settings, cpus, gpus
        self._executable: tuple[Any, ...] = (None, None, None)
        self._variables: dict[str, Any] = {}
        self._candidates: dict[Any, Any] = {}  # Actors, by the call that ends once they are up.
        self._running: dict[Any, tuple[int, Seat, Any]] = {}  # Number, seat and actor, by call.
        self._numbers = itertools.count()
        self._barred_until = 0.0

    def start(self, executable: tuple[Any, ...], variables: Mapping[str, Any]) -> None:
        self._executable = executable
        self._variables = interface_variables(self._settings.nics) | dict(variables)
        self._gather()

    def execute(self, fn: Callable[[Any], Any], mailbox: Mailbox) -> list[Any]:
        """One job, with workers of its own. An exception in `fn` ends it."""
        settings = self._settings
        policy = {
            "HVD_MIN_SIZE": str(settings.min_workers),
            "HVD_RESET_LIMIT": str(settings.reset_limit),
            "HOROVOD_ELASTIC_TIMEOUT": str(settings.elastic_timeout),
        }
        work = functools.partial(_work, fn, self._executable)
        results: list[tuple[int, Any]] = []
        try:
            with contextlib.closing(Rendezvous(ray.util.get_node_ip_address(), policy)) as job:
                self._gather()
                self._admit(job, work, mailbox)
                while self._running:
                    for call in mailbox.wait(self._running):
                        self._collect(job, call, results)
                    for number, _, actor in self._running.values():
                        if number in job.lost:
                            ray.kill(actor)
                    if not results and (job.abandoned or not self._running):
                        raise RuntimeError(
                            f"the job failed: {job.abandoned or 'no worker is left'}"
                        )
                    if not results:
                        self._recruit()
                        self._admit(job, work, mailbox)
        finally:
            self.shutdown()
        return [value for _, value in sorted(results, key=lambda result: result[0])]

    def shutdown(self) -> None:
        for actor in [*self._candidates.values(), *(it[2] for it in self._running.values())]:
            ray.kill(actor)
        self._candidates, self._running = {}, {}

    def _capacity(self) -> int:
        needs = {name: need for name, need in [("CPU", self._cpus), ("GPU", self._gpus)] if need}
        return sum(
            int(
                min(
                    (node["Resources"].get(name, 0) // need for name, need in needs.items()),
                    default=1,
                )
            )
            for node in ray.nodes()
            if node["Alive"]
        )

    def _recruit(self) -> None:
        """Actors that do not fit yet wait in Ray's queue, where its autoscaler sees them."""
        if time.monotonic() < self._barred_until:
            return
        wanted = self._settings.max_workers or max(self._capacity(), self._settings.min_workers)
        for _ in range(wanted - len(self._running) - len(self._candidates)):
            actor = make_actor(self._cpus, self._gpus)
            self._candidates[actor.describe.remote()] = actor

    def _gather(self) -> None:
        self._barred_until = 0
        self._recruit()
        calls, fewest = list(self._candidates), self._settings.min_workers
        ready, _ = ray.wait(calls, num_returns=fewest, timeout=self._settings.elastic_timeout)
        if len(ready) < fewest:
            raise TimeoutError(f"Ray started only {len(ready)} of the {fewest} workers needed")
        likely = max(min(len(calls), self._capacity()), fewest)
        ray.wait(calls, num_returns=likely, timeout=self._settings.timeout_s)

    def _admit(self, job: Rendezvous, work: Callable[..., Any], mailbox: Mailbox) -> None:
        if not self._candidates:
            return
        ready, _ = ray.wait(list(self._candidates), num_returns=len(self._candidates), timeout=0)
        batch = {}
        for call in ready:
            actor = self._candidates.pop(call)
            with contextlib.suppress(ray.exceptions.RayActorError):
                batch[next(self._numbers)] = ray.get(call), actor
        if not batch:
            return
        older = {number: seat for number, seat, _ in self._running.values()}
        places = place(older | {number: seat for number, (seat, _) in batch.items()})
        job.add(batch)
        for number, (seat, actor) in batch.items():
            own = places[number] | {"HVD_NEWCOMER": int(bool(older))}
            actor.update_env_vars.remote(job.variables | own | self._variables)
            self._running[actor.execute.remote(work, mailbox.queue)] = number, seat, actor

    def _collect(self, job: Rendezvous, call: Any, results: list[tuple[int, Any]]) -> None:
        number, seat, actor = self._running.pop(call)
        try:
            if result := ray.get(call):
                results.append(result)
                job.finish()
            else:
                job.fail(number, f"a worker on host {seat.host} has exited")
        except ray.exceptions.RayActorError:
            job.fail(number, f"a worker on host {seat.host} has died")
            self._barred_until = time.monotonic() + self._settings.cooldown
        finally:
            ray.kill(actor)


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
            min_workers=min_np or min_num_proc,
            max_workers=max_np or max_num_proc,
            reset_limit=reset_limit,
            cooldown=(kwargs.get("cooldown_range") or [0])[0],
            elastic_timeout=elastic_timeout,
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
        self._pool = ElasticPool(settings, cpus_per_slot, (gpus_per_slot or 1) if use_gpu else 0)
        self._variables = env_vars or {}

    def start(self) -> None:
        self._pool.start((None, None, None), self._variables)

    def run(self, worker_fn: Callable[[], Any], callbacks: Callbacks = None) -> list[Any]:
        return self._pool.execute(lambda _: worker_fn(), Mailbox(callbacks))
