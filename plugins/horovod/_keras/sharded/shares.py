"""This rank's share of an optimizer's slots, and the ways between that and the whole.

The optimizer has the same list of variables as the plain one. Only the slots' shapes differ. A slot
is known by its index in that list.
"""

import collections
import functools
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from horovod._keras.sharded import backends, kinds
from horovod._keras.sharded.layouts import Layout, Slices, Wholes
from horovod._keras.versions import view_variables
from horovod.common.array_kinds import NUMPY
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.gradients import Reduction
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.process_sets import global_process_set
from horovod.common.runtime import runtime
from horovod.common.shares import trading
from horovod.common.shares.dealing import Shape
from horovod.common.shares.parts import Holding, Part

_START_ALIKE = (
    "with sharded=True, the ranks must have the same weights and optimizer state before the first "
    "step: use BroadcastGlobalVariablesCallback, or broadcast the weights before the optimizer is "
    "built and load any checkpoint on all ranks"
)


class Stamp(NamedTuple):
    era: str  # Tells states apart that were not reached by steps from one another.
    members: int
    iterations: int


class Slot(NamedTuple):
    variable: Any
    place: int
    shape: Shape  # In the plain optimizer.
    dtype: Any  # NumPy's.

    def blank(self) -> Any:
        """Zeros in the plain optimizer's shape, which take no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


def membership(reduction: Reduction) -> tuple[int, int]:
    """This rank's number, and the number of members. A rank outside the set is on its own."""
    process_set = reduction.process_set
    return (process_set.rank() or 0, len(process_set.ranks)) if reduction.needed else (0, 1)


def whole_slots(parts: Iterable[Part], slots: Mapping[int, Slot]) -> dict[int, Any]:
    """The plain optimizer's slots. Those of no elements are in no part."""
    values = {index: value for part in parts for index, value in part.values.items()}
    return {
        index: values[index].reshape(it.shape) if all(it.shape) else it.blank()
        for index, it in slots.items()
    }


def _checksum(arrays: Iterable[Any]) -> int:
    return functools.reduce(lambda sum, it: zlib.crc32(NUMPY.to_host(it).data, sum), arrays, 0)


class Shares:
    def __init__(self, optimizer: Any, variables: Sequence[Any]) -> None:
        self._iterations = optimizer._iterations
        self._reduction: Reduction = optimizer._hvd_reduction
        self._kind = Slices if kinds.is_elementwise(optimizer._hvd_base) else Wholes
        is_local = self._reduction.is_local
        self.variables = {place: it for place, it in enumerate(variables) if not is_local(it)}
        self.slots: dict[int, Slot] = {}
        self._era = "built"
        self._starts_alike = False
        self._adopt(self._kind(self.variables, *membership(self._reduction)))
        # The whole slots and their stamp, where this rank knows them: from a build or a load until
        # the next step, so that it can be the root of a broadcast, and after gather().
        self._whole: tuple[Stamp, dict[int, Any]] | None = self.stamp(), {}

    def _adopt(self, layout: Layout) -> None:
        self.layout = layout
        # The variables that the optimizer updates in place of the sliced ones.
        self.stand_ins: dict[int, Any] = {}
        if isinstance(layout, Slices):
            with backends.outside_graphs():
                for place, variable in self.variables.items():
                    self.stand_ins[place] = backends.stand_in(variable, layout.share_shape(place))

    def outline(self) -> object:
        """Equal for optimizers that can take each other's holdings."""
        return self._kind, {i: (it.place, it.shape, it.dtype) for i, it in self.slots.items()}

    def stamp(self) -> Stamp:
        with backends.outside_graphs():
            return Stamp(self._era, self.layout.members, int(self._iterations.numpy()))

    def begin_step(self) -> None:
        """Before the first step it is a collective."""
        if not self._starts_alike and self.layout.members > 1:
            self._check_start()
        if self._starts_alike or self.layout.members == 1:
            self.forget_whole()

    def _check_start(self) -> None:
        """The first step would mix the ranks' weights and slots, if they differ.

        No later broadcast could mend that, and no guard would see it.
        """
        variables = [self._iterations, *self.variables.values()]
        if not backends.are_initialized(variables):
            return
        values, are_certain = backends.present_values(variables)
        slots = self._whole and _checksum(it for _, it in sorted(self._whole[1].items()))
        own = values and _checksum(values), slots, are_certain
        process_set = self._reduction.process_set
        *checksums, certain = zip(*allgather_object(own, "keras.start", process_set), strict=True)
        weights_differ, slots_differ = (len({*it} - {None}) > 1 for it in checksums)
        if slots_differ or (weights_differ and all(certain)):
            raise HorovodMismatchError(_START_ALIKE)
        if weights_differ and self.layout.member == 0:
            print(
                "hvd: warning: the ranks' variables differ, and hvd can't see whether the values "
                f"that this compiled step is given do too; {_START_ALIKE}.",
                file=sys.stderr,
            )
        self._starts_alike = True

    def cut(self, index: int, variable: Any, place: int, is_constant: bool = False) -> None:
        """Makes a whole slot of the plain optimizer this rank's share, in place."""
        if place not in self.variables or index in self.slots:
            return
        (whole,) = view_variables([variable])
        if is_constant and whole.size:
            whole = np.broadcast_to(np.array(whole.flat[0]), whole.shape)
        else:
            whole = np.array(whole)
        self.slots[index] = Slot(variable, place, whole.shape, whole.dtype)
        assert self._whole
        self._whole[1][index] = whole
        self._write_slots(self._own_rows({index: whole}), [index])

    def _parts(
        self, make: Callable[[int, dict[int, Any]], Part], arrays: Mapping[int, Any]
    ) -> dict[int, Part]:
        by_place: dict[int, dict[int, Any]] = collections.defaultdict(dict)
        for index, array in arrays.items():
            by_place[self.slots[index].place][index] = array
        return {place: make(place, slots) for place, slots in by_place.items()}

    def _own_rows(self, whole: Mapping[int, Any]) -> list[Part]:
        parts, rows = self._parts(self.layout.whole_part, whole), self.layout.rows
        return [part.take(rows(place)) for place, part in parts.items() if rows(place)]

    def _write_slots(self, parts: Iterable[Part], indices: Iterable[int]) -> None:
        values = {index: value for part in parts for index, value in part.values.items()}
        for index in indices:
            variable, place, _, dtype = self.slots[index]
            value = values[index] if self.layout.rows(place) else None
            backends.replace(variable, self.layout.own_slot(place, value, dtype))

    def holding(self) -> Holding:
        """Its arrays may be the slots' own memory."""
        own = {i: it.variable for i, it in self.slots.items() if self.layout.rows(it.place)}
        views = dict(zip(own, view_variables([*own.values()]), strict=True))
        parts = self._parts(self.layout.own_part, views)
        return Holding(self.stamp(), self.layout.member, self.layout.members, [*parts.values()])

    def take(self, holding: Holding) -> None:
        """Makes that the present share, in its dealing. The caller sets the iterations."""
        assert isinstance(holding.stamp, Stamp)
        if (holding.member, holding.members) != (self.layout.member, self.layout.members):
            self._adopt(self._kind(self.variables, holding.member, holding.members))
        self._era = holding.stamp.era
        if self._whole and self._whole[0] != holding.stamp:
            self.forget_whole()  # Other steps from here may come to its stamp again.
        self._write_slots(holding.parts, self.slots)

    def load(self, whole: Mapping[int, Any]) -> None:
        """Takes this rank's share of the plain optimizer's slots. Set the iterations before."""
        arrays = {i: np.array(whole[i], slot.dtype) for i, slot in sorted(self.slots.items())}
        self._era = f"loaded {_checksum(arrays.values())}"
        self._write_slots(self._own_rows(arrays), self.slots)
        self._whole = self.stamp(), arrays

    def whole(self) -> dict[int, Any] | None:
        """The plain optimizer's slots, if this rank knows them."""
        if self.layout.members == 1:
            return whole_slots(self.holding().parts, self.slots)
        return self._whole[1] if self._whole and self._whole[0] == self.stamp() else None

    def forget_whole(self) -> None:
        self._whole = None

    def gather(self) -> None:
        """A collective of the process set, after which whole() gives the slots until a step."""
        if self.layout.members > 1:
            parts = trading.gather_all(self.holding(), self._reduction.process_set)
            self._whole = self.stamp(), whole_slots(parts, self.slots)

    def fetch(self, root_rank: int, holdings: Callable[[Stamp], list[Holding]]) -> Holding:
        """A collective of all ranks: this rank's share of the root's state, dealt anew.

        `holdings` gives what this rank has of the state with a stamp. Nothing changes until take().
        """
        rank, layout = (
            runtime.topology.rank,
            self._kind(self.variables, *membership(self._reduction)),
        )
        whole = self.whole() if rank == root_rank else None
        own = self.stamp(), whole is None, self._reduction.process_set.ranks
        stamp, is_in_shares, ranks = broadcast_object(own, root_rank, "keras.shares")
        offers = holdings(stamp) if is_in_shares and rank in ranks else []
        if whole is not None:
            offers = [Holding(stamp, 0, 1, [*self._parts(layout.whole_part, whole).values()])]
        wanted = {str(it.place): layout.rows(it.place) for it in self.slots.values()}
        parts = trading.redeal(offers, wanted, global_process_set)
        self._starts_alike = True  # The caller sends the root's weights.
        stamp = Stamp(trading.new_era(global_process_set), layout.members, stamp.iterations)
        return Holding(stamp, layout.member, layout.members, parts)

    def fetch_present(self, root_rank: int) -> Holding:
        """Like fetch(), where there are no commits."""
        return self.fetch(
            root_rank, lambda stamp: [self.holding()] if stamp == self.stamp() else []
        )
