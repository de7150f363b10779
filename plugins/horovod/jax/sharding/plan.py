"""Which member holds which rows of which leaf of an optimizer's state."""

import collections
import functools
import math
from typing import Any, NamedTuple

import jax

from horovod.common.agreement import fingerprint
from horovod.common.process_sets import ProcessSet
from horovod.common.shares.dealing import Deal, Item, Shape, all_rows, cut_axis, deal


class Layout(NamedTuple):
    """All that does not depend on the number of members. Leaves are in the order of their paths."""

    names: tuple[str, ...]  # Of the parameters.
    shapes: tuple[Shape, ...]
    whole: tuple[int, ...]  # The parameters that are not cut.
    homes: tuple[int | None, ...]  # For each leaf of the state its parameter, or None if common.
    leaf_shapes: tuple[Shape, ...]
    ranks: tuple[int, ...] | None  # Of the process set. None stands for all, however many.


class Plan:
    """One member's view of a dealing. Get it from plan_for(): jit compares plans by identity."""

    def __init__(self, layout: Layout, member: int, members: int) -> None:
        self.layout, self.member, self.members = layout, member, members
        self.checksum = fingerprint(layout)
        self._whole = set(layout.whole)
        states: collections.Counter[int | None] = collections.Counter()
        for home, shape in zip(layout.homes, layout.leaf_shapes, strict=True):
            states[home] += math.prod(shape)
        self.deals: dict[int, Deal] = {}  # By parameter. An empty one has none.
        # Apart, or a member could get only parameters without state, such as frozen ones.
        for has_state in (True, False):
            weights = {
                home: max(states[home], size)
                for home, size in enumerate(map(math.prod, layout.shapes))
                if size and bool(states[home]) == has_state
            }
            self.deals |= self._deal(weights)

    def _deal(self, weights: dict[int, int]) -> dict[int, Deal]:
        """Evens out the `weights`, by dealing stand-ins that have as many elements."""
        shapes = [
            _as_matrix(shape) if self.is_cut(home) else shape
            for home, shape in enumerate(self.layout.shapes)
        ]
        items = []
        for home, weight in weights.items():
            rows = len(all_rows(shapes[home])) if self.is_cut(home) else 1
            items.append(Item((rows, weight // rows), is_divisible=rows > 1))
        deals = {}
        for home, item, found in zip(weights, items, deal([items], self.members)[0], strict=True):
            shape, owners = shapes[home], found.owners
            deals[home] = Deal(shape, owners) if item.is_divisible else _undivided(shape, found)
        return deals

    def __reduce__(self) -> tuple[Any, ...]:
        return plan_for, (self.layout, self.member, self.members)

    def __repr__(self) -> str:
        return f"member {self.member} of {self.members}"

    def is_cut(self, home: int) -> bool:
        return home not in self._whole

    def rows(self, home: int) -> range | None:
        return self.deals[home].rows_of(self.member)

    def deal_of(self, home: int, shape: Shape) -> Deal:
        """For a value of that shape. If the parameter is cut, the deal has the matrix's shape."""
        return self.deals[home] if self.is_cut(home) else _undivided(shape, self.deals[home])


def _as_matrix(shape: Shape) -> Shape:
    """The first axis alone is too short for a convolution's kernel, or for stacked layers."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape


def _undivided(shape: Shape, like: Deal) -> Deal:
    ((owner, _),) = like.owners
    return Deal(shape, ((owner, all_rows(shape)),))


@functools.cache
def plan_for(layout: Layout, member: int, members: int) -> Plan:
    return Plan(layout, member, members)


def present_plan(layout: Layout, process_set: ProcessSet) -> Plan:
    return plan_for(layout, process_set.rank() or 0, len(process_set.ranks))


def take_rows(array: Any, rows: range) -> Any:
    if rows == all_rows(array.shape):
        return array
    return jax.lax.slice_in_dim(array, rows.start, rows.stop, axis=cut_axis(array.shape))


def put_rows(array: Any, rows: range, part: Any) -> Any:
    if rows == all_rows(array.shape):
        return part
    return jax.lax.dynamic_update_slice_in_dim(array, part, rows.start, cut_axis(array.shape))
