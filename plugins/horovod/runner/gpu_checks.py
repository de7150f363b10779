"""Collectives on GPU tensors whose results every rank can work out by itself."""

import os
import re
import signal
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from horovod.common import constants as hvd
from horovod.common._native import Op
from horovod.common.exceptions import HorovodInternalError
from horovod.common.runtime import runtime
from horovod.common.tensors import View
from horovod.runner.cuda_driver import Gpu

# Inputs repeat with this period, which is a prime so that no misplaced block looks right.
_PERIOD = 65521
_ODD_COUNTS = (1, 1021, 3, 300_007, 64)


class CheckFailed(Exception):
    pass


class Call(NamedTuple):
    """A submitted collective, and what it must give this rank."""

    what: str
    op: Op
    in_place: Sequence[View]  # Empty if libhvd allocates the results.
    expected: Sequence[np.ndarray]
    tolerance: float = 0


class Checks:
    """Each public method is one check, which all ranks call together.

    No tensor has more than `most_bytes`, and the largest should take several steps.
    """

    def __init__(self, gpu: Gpu, most_bytes: int) -> None:
        self._gpu, self._most_bytes = gpu, most_bytes
        self._rank, self._size = runtime.topology[:2]
        self._everyone = range(self._size)
        self._seed = 0
        # Only then is every mean of small integers exact, however the ranks are grouped.
        self._halves_evenly = self._size.bit_count() == 1 and runtime.topology.is_homogeneous

    def first_allreduce(self) -> None:
        self._verify(self._allreduce("float32", [1]))

    def allreduces(self) -> None:
        """All are in flight together, so that some are fused."""
        counts = [min(count, self._most_bytes // 8) for count in _ODD_COUNTS]
        self._verify(
            *(self._allreduce("float32", [count]) for count in counts),
            self._allreduce("float32", [self._most_bytes // 4 - 3]),
            self._allreduce("float32", counts, prescale=0.5, postscale=4),
            self._allreduce("float64", counts),
            self._allreduce("int64", counts),
            self._allreduce("float16", counts, hvd.Max),
            self._allreduce("int16", counts, hvd.Min),
        )

    def averages(self) -> None:
        for dtype in ("float16", "bfloat16"):
            counts = [1021, 7, self._most_bytes // 4 - 1]
            self._verify(self._allreduce(dtype, counts, hvd.Average))

    def other_collectives(self) -> None:
        for most in (4099, self._most_bytes):
            for start in (self._broadcast, self._allgather, self._alltoall, self._reducescatter):
                self._verify(start(most))
        # Shares that are all equal, and a share that is everything, take different calls of NCCL.
        self._verify(self._reducescatter(4096 * self._size + 4), self._reduce(4099))
        if self._halves_evenly:  # Adasum of equal tensors is that tensor.
            values = self._values(0, 1021, self._next_seed())
            self._verify(
                self._submit("Adasum", hvd.ALLREDUCE, "float32", [values], [values], hvd.Adasum)
            )
        self._join()

    def set_removal(self) -> None:
        """Sets come and go while their own collectives and the global set's are on the GPU."""
        count = min(self._most_bytes, 16 << 20) // 4 - 1
        for ranks in (self._everyone[1:], self._everyone[:-1]):
            arguments = None, hvd.GLOBAL_SET_ID, *hvd.NO_REDUCTION, 0, ranks
            added = runtime.session.run(hvd.ADD_PROCESS_SET, None, None, *arguments).value()
            load = [self._allreduce("float32", [count]) for _ in range(3)]
            if self._rank in ranks:
                load.append(self._allreduce("float32", [count], process_set=added, ranks=ranks))
                load[-1].op.wait()  # This waits only until the GPU has been given the work.
            else:
                self._next_seed()
            load += [self._allreduce("float32", [count]) for _ in range(2)]
            runtime.session.run(hvd.REMOVE_PROCESS_SET, None, None, None, added)
            self._verify(*load)

    def killed_rank(self) -> None:
        """The last rank dies with collectives under way, which ends the job."""
        victim = self._size - 1
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # hvdrun is about to stop the survivors.
        tensor = self._gpu.upload(np.zeros(min(self._most_bytes, 32 << 20) // 4, "f4"), "float32")
        try:
            # Nobody is still in an earlier check once this has finished.
            runtime.session.run(hvd.BARRIER, None, None, None, hvd.GLOBAL_SET_ID)
            for step in range(100):
                runtime.session.run(hvd.ALLREDUCE, tensor, tensor, None, hvd.GLOBAL_SET_ID, hvd.Sum)
                if self._rank == victim and step == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
            raise CheckFailed(f"collectives went on without rank {victim}")
        except HorovodInternalError as error:
            if not re.search(rf"\brank {victim}\b", str(error)):
                raise CheckFailed(f"the error does not name rank {victim}: {error}") from None
        values = self._values(self._rank, 1021, self._next_seed())
        copy = self._gpu.upload(values, "float32")
        if not np.array_equal(self._gpu.download(copy.address, copy.shape, copy.dtype), values):
            raise CheckFailed("a survivor's GPU gives wrong bytes")

    def _next_seed(self) -> int:
        self._seed += 1
        return self._seed

    @staticmethod
    def _values(rank: int, count: int, seed: int, below: int = 128) -> np.ndarray:
        period = np.random.default_rng([seed, rank]).integers(below, size=min(count, _PERIOD))
        return np.resize(period.astype(np.float32), count)

    def _reduced(
        self,
        reduce: Callable[..., Any],
        ranks: Sequence[int],
        count: int,
        seed: int,
        below: int = 128,
    ) -> np.ndarray:
        periods = [self._values(rank, min(count, _PERIOD), seed, below) for rank in ranks]
        return np.resize(reduce(periods, axis=0), count)

    def _submit(
        self,
        what: str,
        kind: int,
        dtype: str,
        inputs: Sequence[np.ndarray],
        expected: Sequence[np.ndarray],
        *settings: Any,
        process_set: int = hvd.GLOBAL_SET_ID,
    ) -> Call:
        tensors = [self._gpu.upload(values, dtype) for values in inputs]
        in_place = tensors if kind in (hvd.ALLREDUCE, hvd.BROADCAST, hvd.REDUCE) else None
        op = runtime.session.submit(kind, tensors, in_place, None, process_set, *settings)
        return Call(f"{what} of {dtype}", op, in_place or (), expected)

    def _verify(self, *calls: Call) -> None:
        runtime.session.wait_all(call.op for call in calls)
        runtime.session.check()
        for call in calls:
            for index, expected in enumerate(call.expected):
                if call.in_place:
                    address, shape, _, dtype, *_ = call.in_place[index]
                else:
                    address, shape, dtype, _ = call.op.output_layout(index)
                _compare(call, self._gpu.download(address, shape, dtype), expected)

    def _allreduce(
        self,
        dtype: str,
        counts: Sequence[int],
        op: int = hvd.Sum,
        prescale: float = 1,
        postscale: float = 1,
        process_set: int = hvd.GLOBAL_SET_ID,
        ranks: Sequence[int] | None = None,
    ) -> Call:
        reduce = _REDUCTIONS[op]
        # The sums of these overflow a float16, and their means over up to 64 ranks fit a bfloat16.
        below, unit = (4, 2**14) if op == hvd.Average else (128, 1)
        inputs, expected = [], []
        for count in counts:
            seed = self._next_seed()
            inputs.append(self._values(self._rank, count, seed, below) * unit)
            reduced = self._reduced(reduce, ranks or self._everyone, count, seed, below)
            expected.append(reduced * (unit * prescale * postscale))
        settings = op, prescale, postscale
        what = f"an allreduce ({reduce.__name__})"
        call = self._submit(
            what, hvd.ALLREDUCE, dtype, inputs, expected, *settings, process_set=process_set
        )
        is_exact = op != hvd.Average or (self._halves_evenly and self._size <= 64)
        return call if is_exact else call._replace(tolerance=2**-5)

    def _broadcast(self, most_bytes: int) -> Call:
        seed, root, count = self._next_seed(), self._size - 1, most_bytes // 4 - 1
        own, expected = (self._values(rank, count, seed) for rank in (self._rank, root))
        return self._submit(
            "a broadcast", hvd.BROADCAST, "int32", [own], [expected], *hvd.NO_REDUCTION, root
        )

    def _part(self, most_bytes: int, unevenness: int) -> int:
        """A count of float32 for each rank, such that all together have under `most_bytes`."""
        return max(most_bytes // 4 // self._size - unevenness % 5, 1)

    def _allgather(self, most_bytes: int) -> Call:
        seed = self._next_seed()
        parts = [self._values(rank, self._part(most_bytes, rank), seed) for rank in self._everyone]
        inputs, expected = [parts[self._rank]], [np.concatenate(parts)]
        return self._submit("an allgather", hvd.ALLGATHER, "float32", inputs, expected)

    def _alltoall(self, most_bytes: int) -> Call:
        seed = self._next_seed()

        def part(sender: int, receiver: int) -> np.ndarray:
            count = self._part(most_bytes, sender + 2 * receiver)
            return self._values(sender * self._size + receiver, count, seed)

        sent = [part(self._rank, other) for other in self._everyone]
        expected = np.concatenate([part(other, self._rank) for other in self._everyone])
        settings = *hvd.NO_REDUCTION, 0, [len(each) for each in sent]
        return self._submit(
            "an alltoall", hvd.ALLTOALL, "float32", [np.concatenate(sent)], [expected], *settings
        )

    def _reducescatter(self, most_bytes: int) -> Call:
        seed, count = self._next_seed(), max(most_bytes // 4 - 1, self._size)
        total = self._reduced(np.sum, self._everyone, count, seed)
        inputs = [self._values(self._rank, count, seed)]
        expected = [np.array_split(total, self._size)[self._rank]]
        return self._submit(
            "a reducescatter", hvd.REDUCESCATTER, "float32", inputs, expected, hvd.Sum
        )

    def _reduce(self, count: int) -> Call:
        seed, root = self._next_seed(), self._size - 1
        own = self._values(self._rank, count, seed)
        total = self._reduced(np.sum, self._everyone, count, seed) if self._rank == root else own
        return self._submit("a reduce", hvd.REDUCE, "float32", [own], [total], hvd.Sum, 1, 1, root)

    def _join(self) -> None:
        """Rank 0 joins at once, and so adds zeros to the others' sum."""
        if self._rank == 0:
            self._next_seed()
        else:
            self._verify(self._allreduce("float32", [1021], ranks=self._everyone[1:]))
        settings = *hvd.NO_REDUCTION, 0, None, self._gpu.ordinal
        runtime.session.run(hvd.JOIN, None, None, None, hvd.GLOBAL_SET_ID, *settings)


_REDUCTIONS: dict[int, Callable[..., Any]] = {
    hvd.Sum: np.sum,
    hvd.Average: np.mean,
    hvd.Min: np.min,
    hvd.Max: np.max,
}


def _compare(call: Call, found: np.ndarray, expected: np.ndarray) -> None:
    if found.shape != expected.shape:
        raise CheckFailed(f"{call.what} gave {found.size} elements, not {expected.size}")
    if call.tolerance:
        wrong = ~np.isclose(found, expected, rtol=call.tolerance, atol=0)
    else:
        wrong = found != expected
    if wrong.any():
        first = wrong.argmax()
        raise CheckFailed(
            f"{call.what} gave {wrong.sum()} wrong elements of {found.size}: "
            f"element {first} is {found[first]}, not {expected[first]}"
        )
