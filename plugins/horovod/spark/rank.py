"""A Spark task. The rank is a process of its own, because Spark reuses its Python workers."""

import collections
import json
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any

import pyspark

from horovod.runner import task
from horovod.runner.rendezvous import Seat, place
from horovod.spark.channel import Access, Channel, connect
from horovod.spark.output import EXIT, STDERR, STDOUT, Failure
from horovod.spark.task import GPUS_VARIABLE

_LAST_LINES = 12


def _own_seat() -> Seat:
    gpu = pyspark.TaskContext.get().resources().get("gpu")
    return Seat(socket.gethostname(), gpu.addresses if gpu else [])


def _own_variables() -> dict[str, str]:
    context, own = pyspark.BarrierTaskContext.get(), _own_seat()
    seats = [Seat(*json.loads(text)) for text in context.allGather(json.dumps(own))]
    rank = sorted(range(len(seats)), key=seats.__getitem__).index(context.partitionId())
    return place(dict(enumerate(sorted(seats))))[rank]


def run_rank(
    call: Any, executable: str | None, variables: dict[str, str], access: Access, _: Any
) -> Iterator[bytes]:
    variables = variables | _own_variables()
    with connect(access) as driver:
        result, failure = _run_process(call, executable, variables, driver)
    if failure:
        raise RuntimeError(failure.description)
    yield result


def run_worker(call: Any, group: str, access: Access, _: Any) -> None:
    """For an elastic job. The task succeeds in any case: it is for the driver to replace it."""
    with connect(access) as driver:
        driver.send((group, _own_seat()))
        if (variables := driver.recv()) is not None:
            driver.send(_run_process(call, None, variables, driver)[0])


def _run_process(
    call: Any, executable: str | None, variables: dict[str, str], driver: Channel
) -> tuple[bytes, Failure | None]:
    own = {"PYTHONUNBUFFERED": "1", GPUS_VARIABLE: json.dumps(list(_own_seat().gpus))}
    variables = {**os.environ, **own, **variables}
    rank = int(variables["HOROVOD_RANK"])
    last_lines: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
    lock = threading.Lock()

    def relay(kind: int, pipe: IO[bytes]) -> None:
        with open(pipe.fileno(), errors="replace", newline="", closefd=False) as lines:
            for line in lines:
                line += "" if line.endswith(("\n", "\r")) else "\n"
                with lock:
                    last_lines.append(line)
                    driver.send((rank, kind, line))

    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as result:
        given.write(call.value)
        given.seek(0)
        process = subprocess.Popen(
            task.command(executable),
            env=variables | {"HVD_RESULT_FD": str(result.fileno())},
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[result.fileno()],
        )
        pipes = [(STDOUT, process.stdout), (STDERR, process.stderr)]
        relays = [threading.Thread(target=relay, args=pipe, daemon=True) for pipe in pipes]
        for thread in relays:
            thread.start()
        code = process.wait()
        for thread in relays:
            thread.join(1)  # The agent, if this rank started it, may hold the pipes for longer.
        result.seek(0)
        written = result.read()
        with lock:
            end = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
            failure = f"rank {rank} on host {socket.gethostname()} {end}\n{''.join(last_lines)}"
            was_told = written == task.TOLD_OF_END
            ending = Failure(was_told, failure, code > 0 and not was_told) if code else None
            driver.send((rank, EXIT, ending))
            driver.recv()
        return written, ending
