"""Elastic jobs on Spark. Spark decides where workers run, and hvdrun's policy decides all the rest.

Each worker is a Spark job of one task, so that none waits for another or fails with it.
"""

import contextlib
import dataclasses
import functools
import itertools
import queue
import sys
import time
from collections.abc import Mapping
from typing import Any

import pyspark

from horovod.runner import task
from horovod.runner.hvdrun import JobFailed, check_outcome, text_of
from horovod.runner.rendezvous import Seat, Steering, variables_by_worker
from horovod.spark.channel import Channel
from horovod.spark.output import Failure, OutputServer
from horovod.spark.rank import run_worker

_POLL_SECONDS = 0.05


@dataclasses.dataclass(eq=False)
class _Worker:
    group: str  # Of its Spark job.
    seat: Seat
    # Its variables once it is to start, or None if it is not needed.
    orders: queue.SimpleQueue[Any] = dataclasses.field(default_factory=queue.SimpleQueue)
    has_ended: bool = False
    failure: Failure | None = None
    result: bytes | None = None  # Stays None if the task was lost.


class WorkerServer(OutputServer):
    """Puts each task on `news` when it arrives, and again when it has ended."""

    def __init__(self, *args: Any) -> None:
        self.news: queue.SimpleQueue[tuple[_Worker, bool]] = queue.SimpleQueue()
        super().__init__(*args)

    def serve(self, channel: Channel) -> None:
        worker = _Worker(*channel.recv())
        self.news.put((worker, False))
        try:
            channel.send(variables := worker.orders.get())
            if variables is not None:
                worker.failure = self.relay(channel)
                worker.result = channel.recv()
        finally:
            self.news.put((worker, True))


class ElasticJob:
    def __init__(
        self,
        context: Any,
        server: WorkerServer,
        steering: Steering,
        call: Any,
        variables: Mapping[str, str],
    ) -> None:
        self._context, self._server, self._steering, self._call = context, server, steering, call
        self._variables = {**variables, **steering.variables}
        self._numbers = itertools.count()
        self._requested: set[str] = set()  # The groups whose task has not arrived yet.
        self._errors: queue.SimpleQueue[Exception] = queue.SimpleQueue()
        self._arrived: list[_Worker] = []  # Not offered yet.
        self._workers: list[_Worker] = []  # By id.
        self._wanted = 0
        self._results: dict[int, Any] = {}
        self._own_errors = 0

    def run(self, size: int, most: int, start_timeout: float) -> list[Any]:
        """Starts with `size` workers, and returns the results of the last generation, by rank."""
        try:
            self._gather(size, start_timeout)
            while not self._obey():
                self._request(self._wanted - len(self._arrived))
                self._offer(min(self._wanted, len(self._arrived)))
                self._listen()
                # Or an error that only one rank meets would reset the job for ever.
                if self._own_errors >= most * int(self._setting("spark.task.maxFailures", 4)):
                    raise JobFailed(f"its ranks have raised {self._own_errors} errors")
        except JobFailed as failure:
            raise RuntimeError(f"the job failed: {failure}\n{self._server.failure}") from None
        finally:
            for worker in [*self._workers, *self._arrived]:
                self._stop(worker)
            for group in list(self._requested):  # Each cancelled request removes itself.
                self._context.cancelJobGroup(group)
        return [value for _, value in sorted(self._results.items())]

    def _setting(self, name: str, default: object) -> Any:
        return self._context.getConf().get(name, str(default))

    def _gather(self, size: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self._request(size)
        while len(self._arrived) < size:
            if not self._errors.empty():
                raise RuntimeError("Spark could not start a task") from self._errors.get()
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Spark started {len(self._arrived)} of {size} tasks within {timeout} s; it "
                    "must have a free slot for each rank at the same time"
                )
            self._listen()
        self._arrived.sort(key=lambda worker: worker.seat)
        self._offer(size)

    def _request(self, count: int) -> None:
        """Tasks that do not fit yet wait in Spark's queue, where dynamic allocation sees them."""
        for _ in range(count - len(self._requested)):
            group = f"{self._variables['HVD_JOB_ID']}.{next(self._numbers)}"
            self._requested.add(group)
            pyspark.InheritableThread(functools.partial(self._submit, group), daemon=True).start()

    def _submit(self, group: str) -> None:
        self._context.setJobGroup(group, "hvd", interruptOnCancel=True)
        work = functools.partial(run_worker, self._call, group, self._server.access)
        try:
            self._context.range(1, numSlices=1).foreachPartition(work)
        except Exception as error:
            self._errors.put(error)
        self._requested.discard(group)

    def _offer(self, count: int) -> None:
        offered, self._arrived = self._arrived[:count], self._arrived[count:]
        if offered:
            self._steering.offer({n: it.seat for n, it in enumerate(offered, len(self._workers))})
            self._workers += offered
            self._wanted = 0  # The policy says anew how many it wants.

    def _obey(self) -> bool:
        """Returns whether the job is over."""
        for order in self._steering.orders():
            if "outcome" in order:
                check_outcome(order["outcome"])
                return True
            if "wanted" in order:
                self._wanted = order["wanted"]
            elif "say" in order:
                print(f"hvd: {text_of(order['say'])}", file=sys.stderr)
            elif "stop" in order:
                for number in order["stop"]["workers"]:
                    self._stop(self._workers[number])
            else:
                for number, own in variables_by_worker(order["start"]).items():
                    self._workers[number].orders.put(self._variables | own)
        return False

    def _stop(self, worker: _Worker) -> None:
        worker.orders.put(None)
        if not worker.has_ended:
            self._context.cancelJobGroup(worker.group)

    def _listen(self) -> None:
        with contextlib.suppress(queue.Empty):
            worker, has_ended = self._server.news.get(timeout=_POLL_SECONDS)
            self._requested.discard(worker.group)
            self._on_end(worker) if has_ended else self._arrived.append(worker)

    def _on_end(self, worker: _Worker) -> None:
        worker.has_ended = True
        number = self._workers.index(worker)
        if worker.failure or worker.result is None:
            self._own_errors += bool(worker.failure and worker.failure.is_own_error)
            self._steering.tell(died=number)
        elif ranked := task.unpack(worker.result):
            self._results[ranked[0]] = ranked[1]
            self._steering.tell(returned=number)
        else:
            self._steering.tell(withdrew=number)
