"""Jobs whose ranks run in Spark's tasks."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any

import pyspark

from horovod.runner import encryption
from horovod.runner.rendezvous import Rendezvous, Steering, interface_variables
from horovod.runner.task import pack, unpack
from horovod.spark.elastic import ElasticJob, WorkerServer
from horovod.spark.output import OutputServer
from horovod.spark.rank import run_rank

__all__ = ["run", "run_elastic"]


class _Driver:
    """What static and elastic jobs have in common."""

    def __init__(
        self, env: Mapping[str, str] | None, nics: Iterable[str] | None, encrypt: bool | None
    ) -> None:
        self.context = context = pyspark.SparkContext._active_spark_context
        if context is None:
            raise RuntimeError("horovod.spark needs an active SparkContext")
        local = context.master.startswith("local")
        self.address = "127.0.0.1" if local else context.getConf().get("spark.driver.host")
        self.variables = interface_variables(nics) | dict(env or {})
        self._encrypted = encryption.is_wanted(encrypt, self.variables)
        if self._encrypted and not local:
            _require_own_encryption(context.getConf())
        if self._encrypted or encrypt is not None:
            self.variables[encryption.VARIABLE] = str(int(self._encrypted))

    def size(self, num_proc: int | None) -> int:
        size = self.context.defaultParallelism if num_proc is None else num_proc
        if size < 1:
            raise ValueError(f"num_proc must be at least 1, not {size}")
        return int(size)

    def credentials(self, job: Mapping[str, str]) -> bytes | None:
        return encryption.job_credentials(job["HVD_JOB_TOKEN"]) if self._encrypted else None


def _start_timeout(given: float | None) -> float:
    return given or float(os.environ.get("HOROVOD_SPARK_START_TIMEOUT", 600))


def run(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
    encrypt: bool | None = None,
) -> list[Any]:
    """Calls fn(*args, **kwargs) on `num_proc` ranks, and returns the results by rank.

    The default is Spark's default parallelism. Raises TimeoutError if Spark has not started them
    within `start_timeout` seconds, and RuntimeError if one fails.
    """
    driver = _Driver(env, nics, encrypt)
    context, size, timeout = driver.context, driver.size(num_proc), _start_timeout(start_timeout)
    streams = (stdout or sys.stdout, stderr or sys.stderr)
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(contextlib.closing(Rendezvous(driver.address)))
        variables, credentials = driver.variables | job.variables, driver.credentials(job.variables)
        output = OutputServer(driver.address, streams, prefix_output_with_timestamp, credentials)
        stack.enter_context(output)
        call = context.broadcast(pack(fn, args, kwargs))
        work = functools.partial(run_rank, call, executable, variables, output.access)
        stage = context.range(size, numSlices=size).barrier().mapPartitions(work)
        try:
            results = _collect(context, stage, job.variables["HVD_JOB_ID"], output, timeout)
        finally:
            call.destroy()
    ranked = dict(filter(None, map(unpack, results)))
    return [ranked.get(rank) for rank in range(size)]


def run_elastic(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
    encrypt: bool | None = None,
) -> list[Any]:
    """Like run(), but the job goes on when tasks are lost, and asks Spark for new ones.

    It starts with `num_proc` ranks, which is also the default for the fewest and the most.
    """
    driver = _Driver(env, nics, encrypt)
    size = driver.size(num_proc)
    fewest, most = min_np or min_num_proc, max_np or max_num_proc
    if num_proc is None:
        size = max(fewest or 1, min(size, most or size))
    fewest, most = fewest or size, most or size
    if not 1 <= fewest <= size <= most:
        raise ValueError("num_proc must be from min_num_proc to max_num_proc")
    patience = elastic_timeout or float(os.environ.get("HOROVOD_ELASTIC_TIMEOUT", 600))
    limits = {"min_size": fewest, "max_size": most, "reset_limit": reset_limit}
    streams = (stdout or sys.stdout, stderr or sys.stderr)
    with contextlib.ExitStack() as stack:
        steering = Steering(driver.address, elastic_timeout=patience, **limits)
        stack.callback(steering.close)
        credentials = driver.credentials(steering.variables)
        server = WorkerServer(driver.address, streams, prefix_output_with_timestamp, credentials)
        stack.enter_context(server)
        call = driver.context.broadcast(pack(fn, args, kwargs))
        stack.callback(call.unpersist)
        job = ElasticJob(driver.context, server, steering, call, driver.variables)
        return job.run(size, most, _start_timeout(start_timeout))


def _require_own_encryption(settings: Any) -> None:
    def is_on(name: str) -> bool:
        return str(settings.get(f"spark.{name}", "")).strip().lower() == "true"

    with_secret = is_on("network.crypto.enabled") or is_on("authenticate.enableSaslEncryption")
    if not (is_on("ssl.rpc.enabled") or (is_on("authenticate") and with_secret)):
        raise ValueError(
            "an encrypted job's token travels on Spark's own connections, which are not encrypted; "
            "set spark.authenticate and spark.network.crypto.enabled, or spark.ssl.rpc.enabled"
        )


def _collect(context: Any, stage: Any, group: str, output: OutputServer, timeout: float) -> Any:
    outcome: list[Any] = []

    def collect() -> None:
        context.setJobGroup(group, "hvd", interruptOnCancel=True)
        try:
            outcome.append(stage.collect())
        except Exception as error:
            outcome.append(error)
        output.started.set()

    thread = pyspark.InheritableThread(collect, daemon=True)
    thread.start()
    try:
        if not output.started.wait(timeout):
            raise TimeoutError(
                f"Spark did not start all tasks within {timeout} s; it must have a free slot for "
                "each rank at the same time"
            )
        thread.join()
    finally:
        context.cancelJobGroup(group)
    if isinstance(outcome[0], Exception):
        raise RuntimeError(f"the job failed: {output.failure or outcome[0]}") from outcome[0]
    return outcome[0]
