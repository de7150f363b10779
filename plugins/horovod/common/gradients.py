"""How a list of gradients is reduced, for frameworks that hand over all of them at once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from horovod.common.agreement import fingerprint
from horovod.common.arrays import buckets, byte_size
from horovod.common.compression import NoneCompressor
from horovod.common.constants import Average
from horovod.common.guards.guard import Guard, guards
from horovod.common.guards.parameters import Subject
from horovod.common.matching import explaining_guards, guard_shape, variable_key
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import is_elastic
from horovod.common.util import predivide_factors, split_list


def list_layers(local_layers: Any) -> list[Any]:
    """Makes a list of `local_layers`, which may be None, one layer or several."""
    if local_layers is None:
        return []
    layers = list(local_layers) if isinstance(local_layers, (list, tuple)) else [local_layers]
    for layer in layers:
        if not hasattr(layer, "trainable_weights"):
            raise ValueError(f"local_layers must be Keras layers, not {type(layer).__name__}")
    return layers


# A framework's way to run a step of a guard. It gets a function that returns the guard, the
# variables and their reduced gradients. It returns the gradients to use in their place.
Watch = Callable[[Callable[[], Guard], Sequence[Any], list[Any]], list[Any]]


class Weight(NamedTuple):
    """Stands for a variable, in a framework that has only arrays."""

    name: str
    shape: tuple[int, ...]
    array: Any


def _is_variable(source: Any) -> bool:
    """A tape's source may also be a plain tensor, which is no replica."""
    if isinstance(source, Weight):
        return True
    return hasattr(source, "assign") and bool(
        getattr(source.shape, "is_fully_defined", lambda: True)()
    )


def _subject_of(variables: Sequence[Any]) -> Subject:
    names = [getattr(it, "path", None) or it.name for it in variables]
    return Subject(names, [math.prod(it.shape) for it in variables])


def _is_sparse(gradient: Any) -> bool:
    return hasattr(gradient, "dense_shape")


@dataclasses.dataclass(eq=False)
class _AllBut:
    """Keeps the guard from a compressor, which may fail on an empty tensor or change its shape."""

    guard: Any
    compression: Any

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        return (tensor, self) if tensor is self.guard else self.compression.compress(tensor)

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is self else self.compression.decompress(tensor, ctx)


@dataclasses.dataclass(eq=False)
class Reduction:
    """The settings of a distributed tape or optimizer, and its local variables."""

    compression: Any = NoneCompressor
    op: int = Average
    predivide: float = 1.0
    groups: Any = None  # As from resolve_groups().
    process_set: ProcessSet = global_process_set
    sparse_as_dense: bool = False
    scale_local_gradients: bool = True

    def __post_init__(self) -> None:
        self.factors = prescale, postscale = predivide_factors(self.predivide, self.op)
        self.arguments = {
            "compression": self.compression,
            "op": self.op,
            "prescale_factor": prescale,
            "postscale_factor": postscale,
            "process_set": self.process_set,
        }
        # By identity, as variables are not hashable. Holding them keeps their ids unique.
        self._local: dict[int, Any] = {}
        guards.prepare()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the global process set would keep its ranks when an elastic job changes."""
        vars(self).update(state)
        if self.process_set.process_set_id == global_process_set.process_set_id:
            self.process_set = self.arguments["process_set"] = global_process_set

    def add_local(self, variable: Any) -> None:
        """This variable differs between ranks, so its gradient is not reduced."""
        self._local[id(variable)] = variable

    def is_local(self, variable: Any) -> bool:
        return id(variable) in self._local

    @property
    def needed(self) -> bool:
        if self.process_set.process_set_id is None or not self.process_set.ranks:
            raise ValueError(f"{self.process_set} is not in use: call hvd.init() or register it")
        return bool(self.process_set.included()) and (
            len(self.process_set.ranks) > 1 or is_elastic()
        )

    @property
    def is_compressed(self) -> bool:
        return self.compression is not NoneCompressor

    def reduce(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        grouped_allreduce: Callable[..., Sequence[Any]],
        zeros: Callable[[tuple[int, ...]], Any],
        divide_by_size: Callable[[Any], Any] | None = None,
        name: str = "gradients",
        keys: Sequence[object] | None = None,
        watch: Watch | None = None,
    ) -> list[Any]:
        """Returns the reduced gradients. None stays None. The callables are the framework's.

        `keys` say which variable each gradient belongs to, by default from its place and name.
        Ranks that have gradients for different keys, or in different orders, all get an error.
        """
        results = list(gradients)
        if not self.needed:
            return results
        keys = keys or [*enumerate(map(variable_key, variables))]
        shared = []
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if gradient is not None and not self.is_local(variable):
                shared.append(index)
            elif gradient is not None and self.scale_local_gradients:
                results[index] = (divide_by_size or self._divide_by_size)(gradient)
        if all(map(self.is_local, variables)):
            return results
        # A rank without gradients sends the guard alone, or it would meet the others' next step.
        groups = self._groups(shared, variables) if shared else [[]]
        contents = [[(keys[i], _is_sparse(gradients[i])) for i in group] for group in groups]
        shape = guard_shape(contents)
        guard, arguments = zeros(shape), self.arguments
        if self.is_compressed:
            arguments = arguments | {"compression": _AllBut(guard, self.compression)}
        for number, group in enumerate(groups):
            tensors = [*(gradients[index] for index in group), guard]
            with explaining_guards():
                # Standing plans and int8's error feedback both need the same name in each step.
                reduced = grouped_allreduce(tensors, name=f"{name}.{number}", **arguments)
            for index, gradient in zip(group, reduced, strict=False):
                results[index] = gradient
        if watch:
            watched = [index for index in shared if _is_variable(variables[index])]
            members, reduced = [variables[i] for i in watched], [results[i] for i in watched]
            passed = self.watched(members, reduced, watch, shape, name)
            for index, gradient in zip(watched, passed, strict=True):
                results[index] = gradient
        return results

    def watched(
        self,
        variables: Sequence[Any],
        reduced: list[Any],
        watch: Watch,
        contents: object,
        name: str = "gradients",
    ) -> list[Any]:
        """Runs a step of these variables' guard. Returns what to use in place of `reduced`."""
        if not variables or not guards.are_on:
            return reduced
        tag = f"{name}.{fingerprint(contents, [tuple(it.shape) for it in variables])}"
        find = functools.partial(guards.find, self.process_set, tag, lambda: _subject_of(variables))
        return watch(find, variables, reduced)

    def _divide_by_size(self, gradient: Any) -> Any:
        return gradient / self.process_set.size()

    def _groups(self, indices: list[int], variables: Sequence[Any]) -> list[Sequence[int]]:
        if isinstance(self.groups, int):
            return split_list(indices, self.groups)
        places = {id(variables[index]): index for index in indices}
        named = [
            [places.pop(id(x)) for x in group if id(x) in places] for group in self.groups or ()
        ]
        taken = {index for group in named for index in group}
        rest = [index for index in indices if index not in taken]
        runs = buckets([byte_size(variables[index]) for index in rest])
        return [*filter(None, named), *(rest[run.start : run.stop] for run in runs)]
