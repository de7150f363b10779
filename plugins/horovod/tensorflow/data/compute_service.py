"""Moves a dataset's work to a second job, whose ranks are workers of a tf.data service.

The two jobs find each other through a folder beside the configuration file, which all must see.
"""

import contextlib
import dataclasses
import json
import math
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from horovod.common import basics

_service = tf.data.experimental.service
_POLL_SECONDS = 0.2


def _publish(path: Path, text: str = "") -> None:
    draft = path.with_name(f".{path.name}.{socket.gethostname()}.{os.getpid()}")
    draft.write_text(text)
    draft.replace(path)


def _await(path: Path, timeout: float) -> str:
    deadline = time.monotonic() + timeout
    while not path.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the data service has not written {path} within {timeout} s")
        time.sleep(_POLL_SECONDS)
    return path.read_text()


@dataclasses.dataclass(frozen=True)
class TfDataServiceConfig:
    """With more than one dispatcher, each training rank has its own."""

    dispatchers: int
    workers_per_dispatcher: int
    dispatcher_side: str
    folder: str
    timeout: float = 60

    @classmethod
    def create(
        cls,
        filename: Any,
        dispatchers: int,
        workers: int,
        dispatcher_side: str,
        timeout: float = 60,
    ) -> "TfDataServiceConfig":
        """Sets up a new service, and writes its configuration file."""
        if dispatchers < 1 or workers % dispatchers:
            raise ValueError(f"{workers} workers can't be shared among {dispatchers} dispatchers")
        if dispatcher_side not in ("compute", "training"):
            raise ValueError(f"dispatcher_side is compute or training, not {dispatcher_side!r}")
        path = Path(filename).absolute()
        folder = tempfile.mkdtemp(prefix=f"{path.name}.", dir=path.parent)
        config = cls(dispatchers, workers // dispatchers, dispatcher_side, folder, timeout)
        config.write(path)
        return config

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "TfDataServiceConfig":
        return cls(**config)

    def write(self, filename: Any) -> None:
        _publish(Path(filename), json.dumps(self.to_dict()))

    @classmethod
    def read(cls, filename: Any, wait_for_file_creation: bool = False) -> "TfDataServiceConfig":
        path = Path(filename)
        text = _await(path, math.inf) if wait_for_file_creation else path.read_text()
        return cls.from_dict(json.loads(text))

    def compute_client(self, verbose: int = 1) -> "ComputeClient":
        return ComputeClient(self)


class ComputeClient:
    def __init__(self, config: TfDataServiceConfig) -> None:
        self._config = config
        self._folder = Path(config.folder)

    def shutdown(self) -> None:
        """Ends the service's workers."""
        with contextlib.suppress(FileNotFoundError):  # The workers have ended.
            _publish(self._folder / "shutdown")

    def wait_for_shutdown(self) -> None:
        _await(self._folder / "shutdown", math.inf)

    @contextlib.contextmanager
    def dispatcher(self, index: int) -> Iterator[None]:
        server = _service.DispatchServer()
        port = server.target.rpartition(":")[2]
        _publish(self._folder / f"dispatcher{index}", f"{socket.gethostname()}:{port}")
        try:
            yield
        finally:
            server.stop()

    @contextlib.contextmanager
    def worker(self, index: int) -> Iterator[None]:
        dispatcher = self._dispatcher_address(index // self._config.workers_per_dispatcher)
        address = f"{socket.gethostname()}:%port%"
        server = _service.WorkerServer(_service.WorkerConfig(dispatcher, address))
        _publish(self._folder / f"worker{index}")
        try:
            yield
        finally:
            server.stop()

    def address_for(self, rank: int) -> str:
        """The address of a training rank's dispatcher. Waits until its workers have started."""
        index = rank if self._config.dispatchers > 1 else 0
        if index >= self._config.dispatchers:
            raise ValueError(f"there are {self._config.dispatchers} dispatchers: none for {rank}")
        count = self._config.workers_per_dispatcher
        for worker in range(index * count, (index + 1) * count):
            _await(self._folder / f"worker{worker}", self._config.timeout)
        return f"grpc://{self._dispatcher_address(index)}"

    def _dispatcher_address(self, index: int) -> str:
        return _await(self._folder / f"dispatcher{index}", self._config.timeout)


@contextlib.contextmanager
def tf_data_service(compute_config: TfDataServiceConfig, rank: int) -> Iterator[str]:
    """Yields the address of this rank's dispatcher. With dispatcher_side="training", runs it."""
    client = compute_config.compute_client()
    is_host = compute_config.dispatcher_side == "training" and rank < compute_config.dispatchers
    with client.dispatcher(rank) if is_host else contextlib.nullcontext():
        yield client.address_for(rank)


def send_to_data_service(
    dataset: Any,
    compute_config: TfDataServiceConfig,
    rank: int,
    size: int | None = None,
    processing_mode: Any = "distributed_epoch",
    reuse_dataset: bool = False,
    round_robin: bool = False,
) -> Any:
    """With `reuse_dataset` the ranks share one pass over the data. `round_robin` takes turns."""
    in_turn = reuse_dataset and round_robin
    distribute = _service.distribute(
        processing_mode,
        compute_config.compute_client().address_for(rank),
        job_name="job" if reuse_dataset else None,
        consumer_index=rank if in_turn else None,
        num_consumers=size if in_turn else None,
    )
    return dataset.apply(distribute)


tf.data.Dataset.send_to_data_service = send_to_data_service


def compute_worker_fn(compute_config: TfDataServiceConfig) -> None:
    """Makes this rank a worker until a client calls shutdown()."""
    basics.init()
    client = compute_config.compute_client()
    index, place = divmod(basics.rank(), compute_config.workers_per_dispatcher)
    is_host = compute_config.dispatcher_side == "compute" and place == 0
    dispatcher = client.dispatcher(index) if is_host else contextlib.nullcontext()
    with dispatcher, client.worker(basics.rank()):
        client.wait_for_shutdown()
