"""Finds ranks whose parameters have the same names but not the same shapes.

The shapes are part of the names of an optimizer's collectives, so such ranks would only wait for
each other. Each layout is therefore compared once, under a name that leaves the shapes out.
"""

import collections
import dataclasses
import time
import zlib
from array import array

from horovod.common._native import Op
from horovod.common.constants import ALLREDUCE, Max
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet
from horovod.common.runtime import runtime
from horovod.torch.buckets import Layout, tag_of

_ABOVE_CHECKSUMS = 1 << 32
_POLL_SECONDS = 0.001


@dataclasses.dataclass
class _History:
    """One process set's comparisons in this session."""

    # For the tag of each layout that has been compared, the tag of its names alone.
    names_tags: dict[str, str] = dataclasses.field(default_factory=dict)
    # A step that fails leaves collectives in flight, which a later step's could match.
    mismatch: str | None = None


_histories: collections.defaultdict[tuple[int, ...], _History] = collections.defaultdict(_History)
runtime.after_stop.append(_histories.clear)


class ShapeCheck:
    """A Max allreduce of checksums and their complements. A joined rank's zeros are neutral."""

    def __init__(self, layout: Layout, process_set: ProcessSet, history: _History) -> None:
        self._slots = sorted(layout.slots, key=lambda slot: slot.name)
        self._history = history
        names_tag = tag_of([slot.name for slot in self._slots])
        self._earlier = list(history.names_tags.values()).count(names_tag)
        history.names_tags[layout.tag] = names_tag
        own = [_checksum(layout.tag), *(_checksum([*s.parameter.size()]) for s in self._slots)]
        values = self._values = array("d", own + [_ABOVE_CHECKSUMS - each for each in own])
        name, set_id = f"optimizer_shapes{names_tag}.{self._earlier}", process_set.process_set_id
        self._op = runtime.session.submit(ALLREDUCE, values, values, name, set_id, Max)

    def require_agreement(self, proof: Op) -> None:
        """`proof` is a collective that finishes only if all ranks have this layout."""
        # Ranks may take optimizers with the same names in different orders. Another rank may then
        # send `proof` long before it comes to this comparison, unless this is the first.
        while self._earlier and not self._op.poll():
            if proof.poll():
                return
            time.sleep(_POLL_SECONDS)
        self._op.wait()
        if difference := self._difference():
            self._history.mismatch = difference
            raise HorovodMismatchError(difference)

    def _difference(self) -> str | None:
        count = len(self._values) // 2
        largest, complements = self._values[:count], self._values[count:]
        smallest = [_ABOVE_CHECKSUMS - each for each in complements]
        own_tags = [*self._history.names_tags, *(layout.tag for layout in Layout.alive)]
        if {largest[0], smallest[0]}.issubset(map(_checksum, own_tags)):
            return None
        for slot, high, low in zip(self._slots, largest[1:], smallest[1:], strict=True):
            if high != low:
                return (
                    f"The ranks disagree on the shape of the parameter {slot.name}, which is "
                    f"{list(slot.parameter.size())} on rank {runtime.topology.rank}."
                )
        return (
            f"The ranks group the gradients of {self._slots[0].name} and its optimizer's other "
            "parameters differently. Their dtypes, devices or `groups` must differ."
        )


def start_if_new(layout: Layout, process_set: ProcessSet) -> ShapeCheck | None:
    history = _histories[tuple(process_set.ranks)]
    if history.mismatch:
        raise HorovodMismatchError(
            f"An earlier step failed. {history.mismatch} Call shutdown() and init() to train again."
        )
    return None if layout.tag in history.names_tags else ShapeCheck(layout, process_set, history)


def forget(process_set: ProcessSet) -> None:
    """A rank that was inside join() has missed comparisons, so all ranks must begin anew."""
    _histories[tuple(process_set.ranks)].names_tags.clear()


def _checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())
