"""Runs a guard between the reduction of gradients and their use, also inside a tf.function."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import save_context

from horovod.common.array_kinds import view_of
from horovod.common.guards.guard import Guard
from horovod.common.guards.parameters import Parameters


def _touch(variables: Sequence[Any]) -> list[Any]:
    """Nodes that tf.function orders with all writes to the variables, and that read nothing."""
    handles = collections.defaultdict(list)
    for variable in variables:
        handle = getattr(variable, "_value", variable).handle
        handles[handle.device].append(handle)
    return [tf.identity_n(each)[0] for each in handles.values()]


@tf.autograph.experimental.do_not_convert
def watch_variables(
    find: Callable[[], Guard], variables: Sequence[Any], reduced: list[Any]
) -> list[Any]:
    """Returns gradients that are there only once the guard has seen the variables."""
    parameters = Parameters(lambda place: view_of(variables[place]))

    def step() -> bool:
        find().step(parameters)
        return True

    if tf.executing_eagerly():
        step()
        return reduced
    # A SavedModel can't hold a call of Python, and only a session reads a v1 graph's variables.
    if save_context.in_save_context() or not tf.compat.v1.executing_eagerly_outside_functions():
        return reduced
    parts = tf.nest.flatten(reduced, expand_composites=True)
    places = [place for place, part in enumerate(parts) if tf.is_tensor(part)]
    tensors = [parts[place] for place in places]
    with tf.control_dependencies([*tensors, *_touch(variables)]), tf.device("CPU:0"):
        done = tf.numpy_function(step, [], tf.bool, name="hvd_guard")
    with tf.control_dependencies([done]):
        _touch(variables)
        for place, tensor in zip(places, tf.identity_n(tensors), strict=True):
            parts[place] = tensor
    return list(tf.nest.pack_sequence_as(reduced, parts, expand_composites=True))
