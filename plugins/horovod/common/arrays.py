"""Blocking collectives on NumPy arrays, for adapters whose tensors pass through host memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from horovod.common.constants import (
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    MAX_GROUP_TENSORS,
    REDUCESCATTER,
    Average,
)
from horovod.common.matching import explaining_guards, guard_shape, is_guard
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import runtime
from horovod.common.tensors import output_array
from horovod.common.util import check_reducescatter_op

# Large enough to hide a collective's fixed cost, small enough to start before backward ends.
BUCKET_BYTES = 32 << 20


class Collective(NamedTuple):
    """Everything about a call but its tensors."""

    kind: int
    name: str | None = None
    process_set: ProcessSet = global_process_set
    op: int = Average
    prescale: float = 1.0
    postscale: float = 1.0
    root_rank: int = 0

    def run(self, inputs: Any, outputs: Any = None, splits: Sequence[int] | None = None) -> Any:
        if self.kind == REDUCESCATTER:
            check_reducescatter_op(self.op)
        settings = self.name, self.process_set.process_set_id, *self[3:], splits
        return runtime.session.run(self.kind, inputs, outputs, *settings)

    def on_arrays(self, values: Sequence[Any], splits: Any = None) -> list[Any]:
        """Returns new arrays. An alltoall's are followed by the received splits."""
        if not values:
            return []
        arrays = [np.asarray(value) for value in values]
        if splits is not None:
            splits = np.asarray(splits)
            if splits.ndim != 1 or splits.dtype.kind not in "iu":
                raise ValueError(f"splits must be a list of integers, not {splits!r}")
            splits = splits.tolist()
        with explaining_guards() if is_guard(arrays[-1]) else contextlib.nullcontext():
            op = self.run(arrays, None, splits)
        results = [output_array(op, index) for index in range(len(arrays))]
        if self.kind == ALLTOALL:
            results.append(np.array(op.received_splits(), np.int32))
        return results

    def guarded(self, values: Sequence[Any], contents: object) -> list[Any]:
        """Like on_arrays(), but raises on all ranks unless their `contents` are equal."""
        guard = np.zeros(guard_shape(contents), np.float32)
        if self.kind != ALLTOALL:
            return self.on_arrays([*values, guard])[:-1]
        self._replace(kind=ALLREDUCE).on_arrays([guard])  # An alltoall takes only one tensor.
        return self.on_arrays(values)


def buckets(sizes: Sequence[int]) -> Iterator[range]:
    """Splits a list of tensors, given their sizes in bytes, into runs of about BUCKET_BYTES."""
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if total >= BUCKET_BYTES or end - start == MAX_GROUP_TENSORS // 2 or end == len(sizes):
            yield range(start, end)
            start, total = end, 0


def broadcast_arrays(
    values: Sequence[Any],
    contents: object,
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    read: Callable[[Sequence[Any]], Sequence[Any]] = list,
) -> Iterator[Any]:
    """Yields the root's values, one bucket at a time. The ranks' `contents` must be equal."""
    collective = Collective(BROADCAST, "variables", process_set, root_rank=root_rank)
    checksum = guard_shape(contents)
    # A rank without values takes part too, so that it hears if another rank has some.
    for bucket in [*buckets([byte_size(value) for value in values])] or [range(0)]:
        yield from collective.guarded(read(values[bucket.start : bucket.stop]), checksum)


def byte_size(tensor: Any) -> int:
    """An estimate that all ranks share: an element has 4 bytes, an unknown dimension length 1."""
    return 4 * int(np.prod([size or 1 for size in tensor.shape or ()]))
