"""RayExecutor."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from horovod.ray.elastic import ElasticPool, ElasticSettings
from horovod.ray.worker import Callbacks, Mailbox, Settings, encryption_variables, make_actor
from horovod.runner.rendezvous import Rendezvous, Seat, interface_variables, place


class Coordinator:
    """Makes a job of actors that somebody else has started, as Ray Train does."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.hostnames: set[str] = set()
        self._nodes: dict[int, Seat] = {}
        self.close: Callable[[], Any] = lambda: None

    @property
    def world_size(self) -> int:
        return len(self._nodes)

    def register(self, hostname: str, node_id: str, world_rank: int) -> None:
        self.hostnames.add(hostname)
        self._nodes[world_rank] = Seat(str(node_id))

    def finalize_registration(self) -> dict[int, dict[str, str]]:
        """The variables of each rank."""
        return place(self._nodes)

    def establish_rendezvous(self, variables: Mapping[str, Any] | None = None) -> dict[str, str]:
        """The variables of all ranks. They hold until close(), or the end of this object.

        They include the caller's own `variables`.
        """
        own = dict(variables or {}) | encryption_variables(self.settings, variables or {})
        rendezvous = Rendezvous(ray.util.get_node_ip_address())
        self.close = weakref.finalize(self, rendezvous.close)
        return rendezvous.variables | own


class RayExecutor:
    """Give `num_workers`, or `num_hosts`, or for an elastic job `min_workers`."""

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
        encrypt: bool | None = None,
    ) -> Settings:
        """The ssh arguments are accepted and ignored, since Ray starts the workers."""
        return Settings(timeout_s, placement_group_timeout_s, nics, encrypt=encrypt)

    def __init__(
        self,
        settings: Settings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: int = 600,
        override_discovery: bool = True,
    ) -> None:
        sizes = [size for size in (num_workers, num_hosts, min_workers or max_workers) if size]
        if len(sizes) != 1 or min(*sizes, num_workers_per_host) < 1:
            raise ValueError("give one of num_workers, num_hosts and min_workers, from 1")
        if gpus_per_worker and not use_gpu:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        self.settings = settings
        self.workers: list[Any] = []
        self._cpus, self._gpus = cpus_per_worker, (gpus_per_worker or 1) if use_gpu else 0
        self._bundles, self._per_bundle = sizes[0], num_workers_per_host if num_hosts else 1
        self._strategy = "STRICT_SPREAD" if num_hosts else "PACK"
        self._use_current_group = use_current_placement_group and not num_hosts
        self._own_group: Any = None
        self._coordinator = Coordinator(settings)
        self._pool = None
        if min_workers or max_workers:
            elastic = ElasticSettings(
                settings.timeout_s,
                nics=settings.nics,
                encrypt=getattr(settings, "encrypt", None),
                min_workers=min_workers or 1,
                max_workers=max_workers,
                reset_limit=reset_limit,
                cooldown=cooldown_range[0] if cooldown_range else 0,
                elastic_timeout=elastic_timeout,
            )
            discovery = None if override_discovery else getattr(settings, "discovery", None)
            self._pool = ElasticPool(elastic, self._cpus, self._gpus, discovery)

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, Any] | None = None,
    ) -> None:
        """Starts the workers, each with an instance of `executable_cls` for execute()."""
        executable = (executable_cls, executable_args, executable_kwargs)
        try:
            if self._pool:
                return self._pool.start(executable, extra_env_vars or {})
            self._start_workers(
                interface_variables(self.settings.nics) | dict(extra_env_vars or {})
            )
            self._gather([worker.start_executable.remote(*executable) for worker in self.workers])
        except BaseException:
            self.shutdown()
            raise

    def execute(self, fn: Callable[[Any], Any], callbacks: Callbacks = None) -> list[Any]:
        """Calls fn(executable) on every rank, and returns the results by rank."""
        mailbox = Mailbox(callbacks)
        if self._pool:
            return self._pool.execute(fn, mailbox)
        calls = [worker.execute.remote(fn, mailbox.queue) for worker in self._static_workers()]
        return self._gather(calls, mailbox)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks = None,
    ) -> list[Any]:
        return self.execute(lambda _: fn(*args or (), **kwargs or {}), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Like run(), but returns references at once."""
        return [
            worker.execute.remote(lambda _: fn(*args or (), **kwargs or {}))
            for worker in self._static_workers()
        ]

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """Calls fn(executable) on rank 0 alone."""
        return ray.get(self._static_workers()[0].execute.remote(fn))

    def shutdown(self) -> None:
        if self._pool:
            self._pool.shutdown()
        while self.workers:
            ray.kill(self.workers.pop())
        if self._own_group:
            ray.util.remove_placement_group(self._own_group)
            self._own_group = None
        self._coordinator.close()

    def _static_workers(self) -> list[Any]:
        if not self.workers:
            raise RuntimeError("this needs a job that is not elastic, and start() before it")
        return self.workers

    def _reserve(self) -> Any:
        if self._use_current_group and (group := ray.util.get_current_placement_group()):
            return group
        bundle = {"CPU": self._cpus * self._per_bundle, "GPU": self._gpus * self._per_bundle}
        self._own_group = ray.util.placement_group([bundle] * self._bundles, self._strategy)
        if not self._own_group.wait(self.settings.placement_group_timeout_s):
            raise TimeoutError(
                f"Ray did not find room for {self._bundles} times {bundle} within "
                f"{self.settings.placement_group_timeout_s} s; it has {ray.available_resources()}"
            )
        return self._own_group

    def _start_workers(self, variables: dict[str, Any]) -> None:
        group = self._reserve()
        for number in range(self._bundles * self._per_bundle):
            bundle = number // self._per_bundle if self._own_group else -1
            strategy = PlacementGroupSchedulingStrategy(group, bundle)
            self.workers.append(make_actor(self._cpus, self._gpus, scheduling_strategy=strategy))
        seats = ray.get(
            [worker.describe.remote() for worker in self.workers],
            timeout=self.settings.placement_group_timeout_s,
        )
        order = sorted(range(len(seats)), key=seats.__getitem__)
        self.workers = [self.workers[number] for number in order]
        variables = self._coordinator.establish_rendezvous(variables)
        for rank, own in place(dict(enumerate(sorted(seats)))).items():
            self.workers[rank].update_env_vars.remote(own | variables)

    @staticmethod
    def _gather(calls: list[Any], mailbox: Mailbox | None = None) -> list[Any]:
        """Raises the first error at once, since the others may be waiting for that rank."""
        mailbox = mailbox or Mailbox(None)
        results: dict[Any, Any] = {}
        while len(results) < len(calls):
            for call in mailbox.wait(call for call in calls if call not in results):
                results[call] = ray.get(call)
        return [results[call] for call in calls]
