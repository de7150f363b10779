"""What both routes need to know about one collective."""

from typing import NamedTuple

import jax
import numpy as np

from horovod.common.arrays import Collective
from horovod.common.constants import GATHER_SHARES, REDUCE_SHARES

NO_GUARD = -1
ON_SHARES = (REDUCE_SHARES, GATHER_SHARES)
# See plugins/jax/tickets.h. The number comes first, and a zero pads it to the 64 bits that a CUDA
# stream writes.
TICKET = jax.core.ShapedArray((2,), np.dtype(np.int32))


class Step(NamedTuple):
    """The static part of a collective. Its results are its tensors, followed by a ticket."""

    call: Collective
    # The width of an empty tensor that must be equal on all ranks: see horovod.common.matching.
    guard: int = NO_GUARD
    # Whether the last operand is the forward call's ticket, whose age then serves as the guard.
    has_ticket: bool = False
    # Each result's first dimension, unless the results have the shapes of the tensors.
    rows: tuple[int, ...] | None = None
    splits: tuple[int, ...] = ()  # An alltoall's, or the members and counts of shares.

    def result_types(self, operands: list[jax.Array]) -> list[jax.core.ShapedArray]:
        types = []
        for index, x in enumerate(operands[: len(operands) - self.has_ticket]):
            shape = (self.rows[index], *x.shape[1:]) if self.rows and x.shape else x.shape
            types.append(jax.core.ShapedArray(shape, x.dtype))
        return [*types, TICKET]
