"""Collectives on Python objects."""

import itertools
import pickle
from array import array
from typing import Any

from horovod.common.constants import ALLGATHER, BROADCAST, NO_REDUCTION
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import runtime
from horovod.common.tensors import output_memory

# Sent in place of a length, so that no rank waits for a payload that will never come.
_UNPICKLABLE = -1


def _pickle(obj: Any) -> tuple[bytes, int, Exception | None]:
    import cloudpickle

    try:
        payload = cloudpickle.dumps(obj)
    except Exception as error:
        return b"", _UNPICKLABLE, error
    return payload, len(payload), None


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's object on every rank. The other ranks' `obj` is ignored."""
    name = name or "broadcast_object"

    def broadcast(data: Any, part: str) -> None:
        set_id = process_set.process_set_id
        runtime.session.run(
            BROADCAST, data, data, f"{name}.{part}", set_id, *NO_REDUCTION, root_rank
        )

    if runtime.started and runtime.topology.rank == root_rank:
        payload, size, error = _pickle(obj)
        broadcast(array("q", [size]), "size")
        if error:
            raise error
        broadcast(array("B", payload), "data")
        return obj
    length = array("q", [0])
    broadcast(length, "size")
    if length[0] == _UNPICKLABLE:
        raise HorovodMismatchError(f"{name}: rank {root_rank} could not pickle its object")
    received = array("B", [0]) * length[0]
    broadcast(received, "data")
    return pickle.loads(received)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns every rank's object, in the order of the ranks."""
    name = name or "allgather_object"
    payload, size, error = _pickle(obj)
    parts = [array("q", [size]), payload]
    op = runtime.session.run(ALLGATHER, parts, None, name, process_set.process_set_id)
    if error:
        raise error
    sizes = output_memory(op, 0, itemsize=8).cast("q").tolist()
    if _UNPICKLABLE in sizes:
        culprit = process_set.ranks[sizes.index(_UNPICKLABLE)]
        raise HorovodMismatchError(f"{name}: rank {culprit} could not pickle its object")
    data = output_memory(op, 1)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [pickle.loads(data[start:end]) for start, end in bounds]
