"""Decides which member of a process set owns which rows of which parameter.

The result depends only on the arguments, so every rank works it out for itself.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
# The channels_last formats keep only these tensors' first axis outermost in memory.
_IMAGE_DIMENSIONS = (4, 5)


def cut_axis(shape: Shape) -> int:
    """A run of rows along this axis is one run of elements in row-major order."""
    if len(shape) in _IMAGE_DIMENSIONS:
        return 0
    return next((axis for axis, length in enumerate(shape) if length > 1), 0)


def all_rows(shape: Shape) -> range:
    return range(shape[cut_axis(shape)] if math.prod(shape) > 1 else 1)


def shape_of_rows(shape: Shape, rows: range) -> Shape:
    if rows == all_rows(shape):
        return shape
    axis = cut_axis(shape)
    return *shape[:axis], len(rows), *shape[axis + 1 :]


class Item(NamedTuple):
    shape: Shape
    is_divisible: bool  # Otherwise one member gets all of it.


class Deal(NamedTuple):
    """Who owns one parameter."""

    shape: Shape
    owners: tuple[tuple[int, range], ...]  # Members and their rows, in the order of the rows.

    def rows_of(self, member: int) -> range | None:
        return next((rows for owner, rows in self.owners if owner == member), None)


def shares_of(deals: Iterable[Deal]) -> list[int]:
    """The `values` of a collective on shares, whose tensors are dealt in this way."""
    values: list[int] = []
    for each in deals:
        row = math.prod(each.shape) // len(all_rows(each.shape))
        for member, rows in each.owners:
            if values and values[-2] == member:
                values[-1] += row * len(rows)
            else:
                values += member, row * len(rows)
    return values


def deal(buckets: Sequence[Sequence[Item]], members: int) -> list[list[Deal]]:
    """Evens out the elements overall, and in each bucket as far as its items allow.

    Even buckets keep all links and all ranks busy at once. A member gets one run of each bucket,
    so most small parameters stay whole, and it has only its share of the tensors to loop over.
    """
    loads = [0] * members
    whole = _deal_indivisible(buckets, loads)
    result = []
    for number, bucket in enumerate(buckets):
        cut = iter(_deal_rows([item.shape for item in bucket if item.is_divisible], loads))
        result.append([whole.get((number, place)) or next(cut) for place in range(len(bucket))])
    return result


def _deal_indivisible(
    buckets: Sequence[Sequence[Item]], loads: list[int]
) -> dict[tuple[int, int], Deal]:
    """The largest goes first, each to the member with the least so far."""
    shapes = {
        (number, place): item.shape
        for number, bucket in enumerate(buckets)
        for place, item in enumerate(bucket)
        if not item.is_divisible
    }
    queue, deals = [(0, member) for member in range(len(loads))], {}
    for place, shape in sorted(shapes.items(), key=lambda it: -math.prod(it[1])):
        _, member = queue[0]
        loads[member] += math.prod(shape)
        heapq.heapreplace(queue, (loads[member], member))
        deals[place] = Deal(shape, ((member, all_rows(shape)),))
    return deals


def _deal_rows(shapes: list[Shape], loads: list[int]) -> list[Deal]:
    """Each member's quota makes up for what rounding to rows has cost it so far."""
    total = sum(map(math.prod, shapes))
    even = sum(loads) + total  # Like the quotas, this is multiplied by the number of members.
    quotas = [max(even - load * len(loads), 0) for load in loads]
    scale = sum(quotas) or 1
    ends = [reached * total // scale for reached in itertools.accumulate(quotas)]
    deals, start = [], 0
    for shape in shapes:
        count, owners, begin = len(all_rows(shape)), [], 0
        row = math.prod(shape) // count
        while begin < count:  # A row goes to the member whose quota holds its middle.
            member = bisect.bisect_right(ends, start + begin * row + row // 2, hi=len(ends) - 1)
            end = min(-((start + row // 2 - ends[member]) // row), count) if row else count
            owners.append((member, range(begin, end)))
            loads[member] += (end - begin) * row
            begin = end
        deals.append(Deal(shape, tuple(owners)))
        start += count * row
    return deals
