"""Sending variables and Python objects."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from horovod._keras.versions import without_tables
from horovod.common import objects
from horovod.common.arrays import Collective, buckets, byte_size
from horovod.common.constants import BROADCAST
from horovod.common.matching import guard_shape, keyed_variables
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow.kernels import guard, run


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Gives the variables the root's values. In a v1 graph, returns the operation that does so."""
    by_key = keyed_variables(without_tables(variables))
    listed, checksum = [by_key[key] for key in sorted(by_key)], guard_shape(sorted(by_key))
    call = Collective(BROADCAST, None, process_set, root_rank=root_rank)
    done = []
    # A rank without variables takes part too, so that it hears if another rank has some.
    for bucket in [*buckets([byte_size(variable) for variable in listed])] or [range(0)]:
        some = listed[bucket.start : bucket.stop]
        *values, checked = run(call, [*some, guard(checksum)], node="HorovodBroadcastVariables")
        done += [checked, *(x.assign(value) for x, value in zip(some, values, strict=True))]
    return tf.group([*map(tf.identity, done)])


def broadcast_global_variables(root_rank: int) -> Any:
    if tf.executing_eagerly():
        raise RuntimeError(
            "hvd.broadcast_global_variables() does not support eager execution: "
            "use hvd.broadcast_variables(model.variables, root_rank)"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts all global variables when a monitored session starts."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


# Objects go straight to libhvd, so they need no session and add nothing to a graph.
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    return functools.partial(
        objects.broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return objects.allgather_object(obj, name, process_set)
