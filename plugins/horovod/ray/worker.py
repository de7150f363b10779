"""The actor of one rank, and how a driver calls a group of them."""

import dataclasses
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.util.queue import Queue

from horovod.ray import ray_logger
from horovod.runner import encryption
from horovod.runner.rendezvous import Seat

Callbacks = Sequence[Callable[[dict[str, Any]], None]] | None
POLL_SECONDS = 0.1


@dataclasses.dataclass
class Settings:
    timeout_s: float = 30
    placement_group_timeout_s: float = 100
    nics: Iterable[str] | None = None
    encrypt: bool | None = dataclasses.field(default=None, kw_only=True)


def encryption_variables(settings: Any, variables: Mapping[str, Any]) -> dict[str, str]:
    """Call it before workers are sent the job's token. `settings` may be Ray Train's own."""
    encrypt = getattr(settings, "encrypt", None)
    if not encryption.is_wanted(encrypt, variables):
        return {} if encrypt is None else {encryption.VARIABLE: "0"}
    machines = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    if len(machines) > 1 and os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        raise ValueError(
            "an encrypted job's token travels on Ray's own connections, which are not encrypted; "
            "start Ray with RAY_USE_TLS=1"
        )
    return {encryption.VARIABLE: "1"}


class BaseHorovodWorker:
    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        self.executable: Any = None
        self.update_env_vars(
            {
                "HOROVOD_HOSTNAME": self.node_id(),
                "HOROVOD_RANK": world_rank,
                "HOROVOD_SIZE": world_size,
            }
        )

    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def hostname(self) -> str:
        return socket.gethostname()

    def get_gpu_ids(self) -> list[Any]:
        return ray.get_gpu_ids()

    def describe(self) -> Seat:
        """The host's name includes the node's id, because one machine may run several nodes."""
        return Seat(f"{self.hostname()}-{self.node_id()[:6]}", [*map(str, self.get_gpu_ids())])

    def update_env_vars(self, env_vars: Mapping[str, Any]) -> None:
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        return dict(os.environ)

    def start_executable(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if executable_cls:
            self.executable = executable_cls(*executable_args or (), **executable_kwargs or {})

    def execute(self, func: Callable[[Any], Any], queue: Queue | None = None) -> Any:
        ray_logger.configure(queue)
        return func(self.executable)


def make_actor(cpus: float, gpus: float, **options: Any) -> Any:
    return ray.remote(BaseHorovodWorker).options(num_cpus=cpus, num_gpus=gpus, **options).remote()


class Mailbox:
    """Passes what ranks log to the callbacks."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks or ()
        self.queue = Queue(actor_options={"num_cpus": 0}) if callbacks else None

    def wait(self, calls: Iterable[Any]) -> list[Any]:
        """Waits a short while at most, and returns the calls that have ended."""
        ended: list[Any] = []
        if pending := list(calls):
            ended, _ = ray.wait(pending, timeout=POLL_SECONDS)
        else:
            time.sleep(POLL_SECONDS)
        while self.queue is not None and not self.queue.empty():
            item = self.queue.get()
            for callback in self._callbacks:
                callback(item)
        return ended
