"""Small collectives with which ranks agree on a decision, or check that they are in step."""

import contextlib
import hashlib
from array import array
from collections.abc import Iterator, Sequence

from horovod.common.constants import ALLREDUCE, GLOBAL_SET_ID, Max, Sum
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.objects import broadcast_object
from horovod.common.runtime import runtime

_LIMIT = 2**62


def on_any_rank(name: str, *conditions: object) -> list[bool]:
    """For each condition, whether it holds on at least one rank."""
    flags = array("B", map(bool, conditions))
    runtime.session.run(ALLREDUCE, flags, flags, name, GLOBAL_SET_ID, Max)
    return list(map(bool, flags))


def count_ranks(name: str, *conditions: object) -> list[int]:
    """For each condition, on how many ranks it holds."""
    counts = array("i", map(bool, conditions))
    runtime.session.run(ALLREDUCE, counts, counts, name, GLOBAL_SET_ID, Sum)
    return list(counts)


def fingerprint(*values: object) -> int:
    """A hash of the values' repr() that is the same in every process, and fits a Comparison."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") % _LIMIT


class Comparison:
    """Compares numbers from 0 to 2**62 among the ranks. A rank inside join() has no say."""

    def __init__(
        self, name: str, numbers: Sequence[int], set_id: int | None = GLOBAL_SET_ID
    ) -> None:
        # One Max finds both extremes, and ignores the zeros that a joined rank contributes.
        self._maxima = array("q", [*numbers, *(_LIMIT - number for number in numbers)])
        self._op = runtime.session.submit(ALLREDUCE, self._maxima, self._maxima, name, set_id, Max)

    def ranges(self) -> list[tuple[int, int]]:
        """Waits, and returns each number's lowest and highest value."""
        self._op.wait()
        count = len(self._maxima) // 2
        return [(_LIMIT - self._maxima[count + i], self._maxima[i]) for i in range(count)]

    def all_equal(self) -> bool:
        return all(lowest == highest for lowest, highest in self.ranges())


@contextlib.contextmanager
def raise_together(name: str) -> Iterator[None]:
    """If the block raises ValueError on any rank, the others raise too, and so wait for nothing."""
    error = None
    try:
        yield
    except ValueError as caught:
        error = caught
    highest = array("q", [runtime.topology.rank if error else -1])
    runtime.session.run(ALLREDUCE, highest, highest, name, GLOBAL_SET_ID, Max)
    if (culprit := highest[0]) >= 0:
        text = broadcast_object(str(error), culprit, name)
        raise error or HorovodMismatchError(f"on rank {culprit}, {text}")
