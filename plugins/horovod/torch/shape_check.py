"""Finds ranks whose parameters have the same names but not the same shapes.

The shapes are part of the names of an optimizer's collectives, so such ranks would only wait for
each other. Each layout is therefore compared once, under a name that leaves the shapes out.
"""

import collections
import zlib
from array import array

from horovod.common.constants import ALLREDUCE, Max
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet
from horovod.common.runtime import runtime
from horovod.torch.buckets import Layout, tag_of

_ABOVE_CHECKSUMS = 1 << 32
# By the ranks of a process set: the tag of each layout that has been compared, and of its names.
_compared: collections.defaultdict[tuple[int, ...], dict[str, str]] = collections.defaultdict(dict)
runtime.after_stop.append(_compared.clear)


class ShapeCheck:
    """A Max allreduce of checksums and their complements. A joined rank's zeros are neutral."""

    def __init__(self, layout: Layout, process_set: ProcessSet) -> None:
        self._slots = sorted(layout.slots, key=lambda slot: slot.name)
        self._compared = _compared[tuple(process_set.ranks)]
        names_tag = tag_of([slot.name for slot in self._slots])
        earlier = list(self._compared.values()).count(names_tag)
        self._compared[layout.tag] = names_tag
        own = [_checksum(layout.tag), *(_checksum([*s.parameter.size()]) for s in self._slots)]
        values = self._values = array("d", own + [_ABOVE_CHECKSUMS - each for each in own])
        name, set_id = f"optimizer_shapes{names_tag}.{earlier}", process_set.process_set_id
        self._op = runtime.session.submit(ALLREDUCE, values, values, name, set_id, Max)

    def require_agreement(self) -> None:
        self._op.wait()
        count = len(self._values) // 2
        largest, complements = self._values[:count], self._values[count:]
        smallest = [_ABOVE_CHECKSUMS - each for each in complements]
        # Ranks may take two optimizers with the same names in different orders.
        known = map(_checksum, [*self._compared, *(layout.tag for layout in Layout.alive)])
        if {largest[0], smallest[0]}.issubset(known):
            return
        for slot, high, low in zip(self._slots, largest[1:], smallest[1:], strict=True):
            if high != low:
                raise HorovodMismatchError(
                    f"The ranks disagree on the shape of the parameter {slot.name}, which is "
                    f"{list(slot.parameter.size())} on rank {runtime.topology.rank}."
                )
        raise HorovodMismatchError(
            f"The ranks group the gradients of {self._slots[0].name} and its optimizer's other "
            "parameters differently. Their dtypes, devices or `groups` must differ."
        )


def start_if_new(layout: Layout, process_set: ProcessSet) -> ShapeCheck | None:
    if layout.tag in _compared[tuple(process_set.ranks)]:
        return None
    return ShapeCheck(layout, process_set)


def forget(process_set: ProcessSet) -> None:
    """A rank that was inside join() has missed comparisons, so all ranks must begin anew."""
    _compared.pop(tuple(process_set.ranks), None)


def _checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())
