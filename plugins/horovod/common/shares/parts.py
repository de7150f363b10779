"""What an optimizer keeps for some rows of a parameter, and how that is cut and joined."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from horovod.common.array_kinds import KINDS
from horovod.common.shares.dealing import Shape, cut_axis, shape_of_rows


class Part(NamedTuple):
    """Arrays in the shape of the rows are cut and joined. Other values hold for all rows alike."""

    key: str  # The parameter's name, which is the same on all ranks.
    shape: Shape  # Of the whole parameter.
    rows: range
    values: dict[Any, Any]

    def is_cut(self, value: Any) -> bool:
        return type(value) in KINDS and value.shape == shape_of_rows(self.shape, self.rows)

    def take(self, rows: range) -> "Part":
        """`rows` lie within this part's. The result shares its memory."""
        if rows == self.rows:
            return self
        first = rows.start - self.rows.start
        index = *[slice(None)] * cut_axis(self.shape), slice(first, first + len(rows))
        values = {name: it[index] if self.is_cut(it) else it for name, it in self.values.items()}
        return self._replace(rows=rows, values=values)


class Holding(NamedTuple):
    """One member's share of the state."""

    stamp: Hashable  # Equal for the holdings of one dealing at one step, and for no others.
    member: int
    members: int
    parts: list[Part]


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def join(parts: Iterable[Part]) -> list[Part]:
    """Makes one part of each parameter's, which must adjoin."""
    by_key = collections.defaultdict(list)
    for part in parts:
        by_key[part.key].append(part)
    return [_join_one(sorted(each, key=lambda it: it.rows.start)) for each in by_key.values()]


def _join_one(parts: list[Part]) -> Part:
    first = parts[0]
    if len(parts) == 1:
        return first
    values = dict(first.values)
    for name, value in first.values.items():
        if first.is_cut(value):
            pieces = [part.values[name] for part in parts]
            values[name] = KINDS[type(value)].concatenate(pieces, cut_axis(first.shape))
    return first._replace(rows=range(first.rows.start, parts[-1].rows.stop), values=values)
