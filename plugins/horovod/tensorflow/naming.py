"""The names by which the collectives of a tf.function match across ranks.

A graph runs its nodes in any order, so each collective needs a name. TensorFlow's node names won't
do: the 3 of add_3 counts every addition in the graph, and the 4 of dense_4 every Dense layer that
the process has built. So these numbers are dropped, and the collectives that are then namesakes are
numbered among themselves, within their own graph.

A function may be called twice at once. The kernel tells the calls apart by the names of the
calling nodes, which TensorFlow prefixes when it inlines them. Those nodes are renamed likewise.

A v1 graph keeps TensorFlow's names, as it may gain collectives after others have run.
"""

import collections
import functools
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework.func_graph import FuncGraph

from horovod._keras.names import without_keras_number
from horovod.common.constants import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, JOIN, REDUCESCATTER

OP_TYPES = {
    ALLREDUCE: "HorovodAllreduce",
    ALLGATHER: "HorovodAllgather",
    BROADCAST: "HorovodBroadcast",
    ALLTOALL: "HorovodAlltoall",
    REDUCESCATTER: "HorovodReducescatter",
    JOIN: "HorovodJoin",
}
_CALLING_TYPES = {"StatefulPartitionedCall", "If", "While", "Case"}


def _enclosing(graph: Any) -> Iterator[Any]:
    """The branches and bodies of control flow inherit the name scope of the graph around them."""
    yield graph
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
        yield graph


def _was_repeated(graph: Any, path: str) -> bool:
    """Whether TensorFlow has had to number this name."""
    forward = path.lower().removeprefix("gradient_tape/")
    return any(
        each._names_in_use.get(key, 0) > 1
        for each in _enclosing(graph)
        for key in (path.lower(), forward)
    )


def without_numbers(graph: Any, path: str) -> str:
    """Drops the numbers that TensorFlow and Keras added to a name, and keeps those of the user."""
    parts, plain = path.split("/"), []
    for index, part in enumerate(parts):
        stem = re.sub(r"_\d+$", "", part)
        is_automatic = stem != part and _was_repeated(graph, "/".join([*parts[:index], stem]))
        plain.append(without_keras_number(stem if is_automatic else part))
    return "/".join(plain)


class _Namesake(NamedTuple):
    order: tuple[int, ...]
    label: Any  # The constant that the kernel reads the name from.


class _Labels:
    """The labels of one graph's collectives."""

    def __init__(self) -> None:
        self.namesakes: dict[tuple[Hashable, str], list[_Namesake]] = collections.defaultdict(list)
        self.out_of_order: set[tuple[Hashable, str]] = set()
        self.scope_order: dict[str, int] = {}
        self.gradient_counts: collections.Counter[Hashable] = collections.Counter()

    def add(self, channel: Hashable, name: str, order: tuple[int, ...]) -> Any:
        namesakes = self.namesakes[channel, name]
        if namesakes and order < namesakes[-1].order:
            self.out_of_order.add((channel, name))
        namesakes.append(_Namesake(order, tf.constant(_numbered(name, len(namesakes)))))
        return namesakes[-1].label

    def renumber(self) -> None:
        """Unnamed collectives go by the order of their inputs, whatever their own order."""
        while self.out_of_order:
            _, name = key = self.out_of_order.pop()
            self.namesakes[key].sort(key=lambda namesake: namesake.order)
            for number, namesake in enumerate(self.namesakes[key]):
                text = tf.make_tensor_proto(_numbered(name, number))
                namesake.label.op._set_attr("value", tf.compat.v1.AttrValue(tensor=text))


def _numbered(name: str, number: int) -> str:
    return f"{name}#{number}" if number else name


def _labels_of(graph: Any) -> _Labels:
    if not hasattr(graph, "_hvd_labels"):
        graph._hvd_labels = _Labels()
    labels: _Labels = graph._hvd_labels
    return labels


def label_in_function(
    graph: Any, channel: Hashable, name: str | None, source: str, ignore_name_scope: bool
) -> Any:
    """The label of a collective called `name`, or else named after its input, `source`.

    Collectives of different channels, which are a kind and a process set, can't meet.
    """
    labels, scope = _labels_of(graph), graph.get_name_scope()
    order: tuple[int, ...] = (labels.scope_order.setdefault(scope, len(labels.scope_order)),)
    if not name:
        node, _, output = source.partition(":")
        name = f"{without_numbers(graph, node)}:{output}"
        order += tuple(map(int, re.findall(r"_(\d+)", node)))
    if scope and not ignore_name_scope:
        name = f"{without_numbers(graph, scope)}/{name}"
    graph._add_scope_exit_callback(labels.renumber)
    return labels.add(channel, name, order)


def gradient_label(forward_kind: int, forward_label: Any) -> Any:
    """Named after the forward collective, as the ranks' backward passes may differ in order."""
    counts = _labels_of(tf.compat.v1.get_default_graph()).gradient_counts
    key = forward_label if isinstance(forward_label, str) else forward_label.ref()
    counts[key] += 1
    suffix = _numbered(f".gradient_of_{OP_TYPES[forward_kind]}", counts[key] - 1)
    return tf.strings.join([forward_label, suffix])


def _callees(function: Any) -> Any:
    """TensorFlow 2.13 lists them only in the function's graph."""
    return (
        function.children if hasattr(function, "children") else function.graph._functions.values()
    )


def _calls_a_collective(graph: Any, attrs: dict[str, Any]) -> bool:
    names = [each.name for attr in attrs.values() for each in (attr.func, *attr.list.func)]
    called = filter(None, map(graph._get_function, filter(None, names)))
    functions = [each for function in called for each in (function, *_callees(function))]
    return any(
        node.op in OP_TYPES.values()
        for function in functions
        for node in function.cached_definition.node_def
    )


def _name_of_call(graph: Any, name: str) -> str:
    """A name that ends in a slash is taken as it is, without the current scope."""
    scope = graph.get_name_scope()
    path = name[:-1] if name.endswith("/") else f"{scope}/{name}".lstrip("/")
    with graph.name_scope(None):
        return str(graph.unique_name(f"{without_numbers(graph, path)}.hvd")) + "/"


_create_op = FuncGraph._create_op_internal


# TensorFlow has no hook for this, and a node can't be renamed once it exists.
@functools.wraps(_create_op)
def _create_op_and_name_calls(
    graph: Any,
    op_type: str,
    inputs: Any,
    dtypes: Any = None,
    input_types: Any = None,
    name: str | None = None,
    attrs: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if op_type in _CALLING_TYPES and _calls_a_collective(graph, attrs or {}):
        name = _name_of_call(graph, name or op_type)
    return _create_op(graph, op_type, inputs, dtypes, input_types, name, attrs, *args, **kwargs)


FuncGraph._create_op_internal = _create_op_and_name_calls
