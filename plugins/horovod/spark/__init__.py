"""Jobs whose ranks run in the tasks of a Spark barrier stage."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any

import pyspark

from horovod.runner import encryption, task
from horovod.runner.rendezvous import Rendezvous, interface_variables
from horovod.spark.output import OutputServer
from horovod.spark.rank import run_rank

__all__ = ["run"]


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
    context = pyspark.SparkContext._active_spark_context
    if context is None:
        raise RuntimeError("horovod.spark.run() needs an active SparkContext")
    size = context.defaultParallelism if num_proc is None else num_proc
    if size < 1:
        raise ValueError(f"num_proc must be at least 1, not {size}")
    timeout = start_timeout or float(os.environ.get("HOROVOD_SPARK_START_TIMEOUT", 600))
    local = context.master.startswith("local")
    address = "127.0.0.1" if local else context.getConf().get("spark.driver.host")
    streams = (stdout or sys.stdout, stderr or sys.stderr)
    variables = interface_variables(nics) | dict(env or {})
    encrypted = encryption.is_wanted(encrypt, variables)
    if encrypted and not local:
        _require_own_encryption(context.getConf())
    if encrypted or encrypt is not None:
        variables[encryption.VARIABLE] = str(int(encrypted))
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(contextlib.closing(Rendezvous(address)))
        variables |= job.variables
        credentials = encryption.job_credentials(variables["HVD_JOB_TOKEN"]) if encrypted else None
        output = OutputServer(address, streams, prefix_output_with_timestamp, credentials)
        stack.enter_context(output)
        call = context.broadcast(task.pack(fn, args, kwargs))
        work = functools.partial(run_rank, call, executable, variables, output.access)
        stage = context.range(size, numSlices=size).barrier().mapPartitions(work)
        try:
            results = _collect(context, stage, job.variables["HVD_JOB_ID"], output, timeout)
        finally:
            call.destroy()
    ranked = dict(filter(None, map(task.unpack, results)))
    return [ranked.get(rank) for rank in range(size)]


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
