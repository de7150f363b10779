"""The two ways to share out the variables, each with its reduce-scatter and its gather.

A variable is known by its place in the optimizer's list. Tensors are given and returned by place.
"""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from horovod._keras.sharded import backends
from horovod.common.arrays import buckets, byte_size
from horovod.common.process_sets import ProcessSet
from horovod.common.shares.dealing import Item, Shape, deal
from horovod.common.shares.parts import Part

Tensors = dict[int, Any]
# Gets tensors, and for each some places that all members must agree on. Returns this member's rows
# of the tensors, reduced.
Reduce = Callable[[list[Any], list[list[int]]], list[Any]]


class Layout:
    def __init__(self, variables: Mapping[int, Any], member: int, members: int) -> None:
        self.member, self.members = member, members
        self._shapes = {place: backends.shape_of(it) for place, it in variables.items()}
        self._sizes = {place: math.prod(shape) for place, shape in self._shapes.items()}
        self._dtypes = {place: backends.dtype_of(it) for place, it in variables.items()}

    def rows(self, place: int) -> range:
        """Those of whole_part() that this member has."""
        raise NotImplementedError

    def whole_part(self, place: int, slots: Mapping[int, Any]) -> Part:
        """Of the plain optimizer's slots for a variable."""
        raise NotImplementedError

    def own_part(self, place: int, slots: Mapping[int, Any]) -> Part:
        """Of this member's slots for a variable."""
        raise NotImplementedError

    def own_slot(self, place: int, value: Any, dtype: Any) -> Any:
        """The reverse of own_part(), in new memory. `value` is None if there are no rows."""
        raise NotImplementedError

    def own(self, tensors: Tensors) -> Tensors:
        """This member's shares of tensors that are the same on all members."""
        raise NotImplementedError

    def scatter(self, gradients: Tensors, reduce: Reduce) -> Tensors:
        raise NotImplementedError

    def gather(self, shares: Tensors, places: Sequence[int], process_set: ProcessSet) -> Tensors:
        raise NotImplementedError


class Slices(Layout):
    """Each variable is flattened, padded with zeros, and cut into equal slices."""

    def _length(self, place: int) -> int:
        return -(-self._sizes[place] // self.members)

    def share_shape(self, place: int) -> Shape:
        """Differs on member 0, so that a broadcast of optimizer.variables is a mismatch error.

        Such a broadcast would otherwise overwrite all members' slots with those of one slice.
        """
        return (self._length(place),) if self.member else (1, self._length(place))

    def rows(self, place: int) -> range:
        length = self._length(place)
        return range(self._sizes[place])[self.member * length :][:length]

    def whole_part(self, place: int, slots: Mapping[int, Any]) -> Part:
        return self._part(place, range(self._sizes[place]), slots)

    def own_part(self, place: int, slots: Mapping[int, Any]) -> Part:
        return self._part(place, self.rows(place), slots)

    def _part(self, place: int, rows: range, slots: Mapping[int, Any]) -> Part:
        values = {index: it.reshape(-1)[: len(rows)] for index, it in slots.items()}
        return Part(str(place), (self._sizes[place],), rows, values)

    def own_slot(self, place: int, value: Any, dtype: Any) -> Any:
        slot = np.zeros(self._length(place), dtype)
        if value is not None:
            slot[: len(self.rows(place))] = value
        return slot.reshape(self.share_shape(place))

    def own(self, tensors: Tensors) -> Tensors:
        shares = {}
        for place, tensor in tensors.items():
            rows = self.rows(place)
            piece = _padded(ops.reshape(tensor, (-1,))[rows.start : rows.stop], self._length(place))
            shares[place] = ops.reshape(piece, self.share_shape(place))
        return shares

    def scatter(self, gradients: Tensors, reduce: Reduce) -> Tensors:
        vectors = [
            _padded(ops.reshape(gradient, (-1,)), self._length(place) * self.members)
            for place, gradient in gradients.items()
        ]
        reduced = zip(gradients, reduce(vectors, [[place] for place in gradients]), strict=True)
        return {place: ops.reshape(it, self.share_shape(place)) for place, it in reduced}

    def gather(self, shares: Tensors, places: Sequence[int], process_set: ProcessSet) -> Tensors:
        vectors, gathered = [ops.reshape(shares[it], (self._length(it),)) for it in places], []
        for number, run in enumerate(buckets([byte_size(it) * self.members for it in vectors])):
            group = vectors[run.start : run.stop]
            gathered += backends.allgather(group, name=f"weights.{number}", process_set=process_set)
        return {
            place: ops.reshape(vector[: self._sizes[place]], self._shapes[place])
            for place, vector in zip(places, gathered, strict=True)
        }


class Wholes(Layout):
    """Each variable has one owner. A member's variables of one dtype travel as one vector.

    A reducescatter of k rows gives one to each of the first k members. So the members with longer
    vectors come first, and the vectors, one above the other, are cut into rectangles.
    """

    def __init__(self, variables: Mapping[int, Any], member: int, members: int) -> None:
        super().__init__(variables, member, members)
        self._owners: dict[int, int] = {}
        for places in self._by_dtype(list(variables)).values():
            (deals,) = deal([[Item(self._shapes[it], False) for it in places]], members)
            hands = collections.defaultdict(list)
            for place, each in zip(places, deals, strict=True):
                hands[each.owners[0][0]].append(place)
            for owner, hand in enumerate(sorted(hands.values(), key=self._total, reverse=True)):
                self._owners |= dict.fromkeys(hand, owner)

    def _total(self, places: Sequence[int]) -> int:
        return sum(self._sizes[place] for place in places)

    def _by_dtype(self, places: Sequence[int]) -> dict[str, list[int]]:
        found = collections.defaultdict(list)
        for place in places:
            found[self._dtypes[place]].append(place)
        return found

    def _hands(self, places: Sequence[int]) -> list[list[int]]:
        hands: list[list[int]] = [[] for _ in range(self.members)]
        for place in places:
            hands[self._owners[place]].append(place)
        return hands

    def _split(self, vector: Any, hand: list[int]) -> Tensors:
        starts = itertools.accumulate((self._sizes[place] for place in hand), initial=0)
        return {
            place: ops.reshape(vector[start : start + self._sizes[place]], self._shapes[place])
            for place, start in zip(hand, starts, strict=False)
        }

    def rows(self, place: int) -> range:
        return range(self._owners[place] == self.member)

    def whole_part(self, place: int, slots: Mapping[int, Any]) -> Part:
        return Part(str(place), (), range(1), dict(slots))

    own_part = whole_part

    def own_slot(self, place: int, value: Any, dtype: Any) -> Any:
        return np.zeros(0, dtype) if value is None else np.array(value)

    def own(self, tensors: Tensors) -> Tensors:
        return {place: tensor for place, tensor in tensors.items() if self.rows(place)}

    def scatter(self, gradients: Tensors, reduce: Reduce) -> Tensors:
        groups = self._by_dtype(list(gradients))
        cuts = {it: self._rectangles(gradients, places, it) for it, places in groups.items()}
        contents = [[] if n else groups[it] for it in cuts for n in range(len(cuts[it]))]
        reduced = iter(reduce([*itertools.chain(*cuts.values())], contents))
        shares: Tensors = {}
        for dtype, places in groups.items():
            vector = _joined([next(reduced) for _ in cuts[dtype]], dtype)
            shares |= self._split(vector, self._hands(places)[self.member])
        return {place: shares[place] for place in gradients if place in shares}

    def _rectangles(self, gradients: Tensors, places: list[int], dtype: str) -> list[Any]:
        hands = self._hands(places)
        # Where gradients are missing, a vector may have to be padded to the length of a later one.
        lengths = [*itertools.accumulate(map(self._total, reversed(hands)), max)][::-1]
        vectors = [
            _padded(_joined([gradients[place] for place in hand], dtype), length)
            for hand, length in zip(hands, lengths, strict=True)
        ]
        return [
            ops.stack([it[start:end] for it in vectors if it.shape[0] >= end])
            for start, end in itertools.pairwise(sorted({0, *lengths}))
        ]

    def gather(self, shares: Tensors, places: Sequence[int], process_set: ProcessSet) -> Tensors:
        wholes: Tensors = {}
        for dtype, some in self._by_dtype(places).items():
            hands = self._hands(some)
            own = _joined([shares[place] for place in hands[self.member]], dtype)
            lengths = [*map(self._total, hands)]
            vectors = backends.allgather_rows(own, lengths, f"weights.{dtype}", process_set)
            for vector, hand in zip(vectors, hands, strict=True):
                wholes |= self._split(vector, hand)
        return wholes


def _joined(tensors: list[Any], dtype: str) -> Any:
    if not tensors:
        return ops.zeros((0,), dtype)
    return ops.concatenate([ops.reshape(ops.cast(it, dtype), (-1,)) for it in tensors])


def _padded(vector: Any, length: int) -> Any:
    missing = length - vector.shape[0]
    return ops.concatenate([vector, ops.zeros((missing,), vector.dtype)]) if missing else vector
