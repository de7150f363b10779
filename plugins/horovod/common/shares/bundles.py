"""A value and all its arrays in one block of host memory, which goes to another rank in one send.

The block holds the length of a pickle, the pickle, and the arrays' bytes.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from horovod.common.array_kinds import KINDS, HostArray, kind_of
from horovod.common.constants import GLOBAL_SET_ID
from horovod.common.durable import packing
from horovod.common.runtime import runtime

Bundle = np.ndarray[Any, np.dtype[np.uint8]]

_ALIGNMENT = 64
_CHANNEL = b"hvd.shares"


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _memory(size: int, spares: list[Bundle]) -> Bundle:
    """Fresh pages would cost more than filling them does."""
    for place, spare in enumerate(spares):
        if spare.size == size:
            return spares.pop(place)
    return np.empty(size, np.uint8)


def pack(value: Any, spares: list[Bundle] | None = None) -> Bundle:
    """Takes over one of `spares`, if it fits."""
    arrays: dict[int, tuple[Any, int]] = {}
    end = 0

    def refer(item: Any) -> Hashable:
        nonlocal end
        if not (kind := kind_of(item)):
            return None
        if id(item) not in arrays:
            arrays[id(item)] = item, end
            end += _aligned(item.nbytes or 1)
        form = kind.name, kind.dtype_name(item), tuple(item.shape), kind.details(item)
        return arrays[id(item)][1], item.nbytes, *form

    pickled = packing.dumps(value, refer)
    start = _aligned(8 + len(pickled))
    bundle = _memory(start + end, spares or [])
    bundle[:8].view(np.int64)[0] = len(pickled)
    bundle[8 : 8 + len(pickled)] = np.frombuffer(pickled, np.uint8)
    for array, offset in arrays.values():
        bundle[start + offset :][: array.nbytes] = KINDS[type(array)].to_host(array).data
    return bundle


def unpack(bundle: Bundle, as_stored: bool = True) -> Any:
    """The arrays are copies, on the CPU. With `as_stored`, scalars go back to their device."""
    length = int(bundle[:8].view(np.int64)[0])
    data = bundle[_aligned(8 + length) :]

    @functools.cache
    def make(reference: Any) -> Any:
        offset, size, kind, dtype, shape, details = reference
        host = HostArray(dtype, shape, data[offset : offset + size])
        array = packing.kind_named(kind).from_host(
            host, details if as_stored and not shape else None
        )
        return array.copy() if isinstance(array, np.ndarray) else array

    return packing.Unpickler(bundle[8 : 8 + length].tobytes(), make).load()


def exchange(
    outgoing: Mapping[int, Bundle], senders: Iterable[int], spares: list[Bundle] | None = None
) -> dict[int, Bundle]:
    """Sends to some ranks and receives from some. Both are numbered as in the whole job."""
    session, route = runtime.session, (0, _CHANNEL, GLOBAL_SET_ID)
    sends = [
        session.send(message, rank, *route)
        for rank, bundle in outgoing.items()
        for message in (np.array([bundle.size], np.int64), bundle)
    ]
    sizes = {rank: np.empty(1, np.int64) for rank in senders}
    session.wait_all([session.receive(size, rank, *route) for rank, size in sizes.items()])
    incoming = {rank: _memory(int(size[0]), spares or []) for rank, size in sizes.items()}
    session.wait_all(sends + [session.receive(it, rank, *route) for rank, it in incoming.items()])
    return incoming
