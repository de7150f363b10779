"""Making sure that the tensors which meet in a collective are the same ones on all ranks.

The tensors of a group meet by position, and libhvd compares only their shapes and dtypes. So an
adapter that makes a group adds a guard: an empty tensor whose shape is a checksum of what the group
holds. A guard moves no bytes, and turns ranks that send different things into a mismatch error.
"""

import collections
import contextlib
import functools
import re
import zlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet


class GuardedMismatchError(HorovodMismatchError):
    """A mismatch in a group that ends with a guard."""


@contextlib.contextmanager
def explaining_guards() -> Iterator[None]:
    """Adds to a mismatch error what the guard's shape means, as TensorFlow's kernels do."""
    try:
        yield
    except GuardedMismatchError:
        raise
    except HorovodMismatchError as error:
        raise GuardedMismatchError(
            f"{error}. The shape of the empty last tensor is a checksum of what the rank sent. If "
            "it differs, the ranks have different variables, keys or gradients, or have them in "
            "different orders."
        ) from None


def is_guard(array: Any) -> bool:
    return bool(array.ndim == 2 and array.shape[0] == 0)


def guard_shape(contents: object) -> tuple[int, int]:
    """`contents` must have the same repr() on all ranks that agree."""
    return 0, zlib.crc32(repr(contents).encode()) >> 1


def variable_key(variable: Any) -> str:
    """The part of a TensorFlow or Keras variable's name that is the same in every process.

    Numbers such as the 4 of dense_4 depend on what else a process has built, and the outer scopes
    on whether it built the model or loaded it. A Keras 2 variable has no dependable scope at all.
    """
    if not hasattr(variable, "assign"):  # A tape's source may be a plain tensor.
        return ""
    return _key_of(getattr(variable, "path", None) or variable.name.rpartition("/")[2])


@functools.lru_cache(maxsize=1 << 16)
def _key_of(path: str) -> str:
    *scopes, leaf = (re.sub(r"(_\d+)*(:\d+)?$", "", part) for part in path.split("/"))
    # Keras 3 joins a variable's whole path into the name of its slot: adam/net_dense_bias_momentum.
    return f"{scopes[-1]}/{leaf.rpartition('_')[2]}" if scopes else leaf


def count_namesakes(keys: Iterable[Hashable]) -> Iterator[tuple[Any, int]]:
    """Pairs each key with the number of equal keys before it."""
    seen: collections.Counter[Hashable] = collections.Counter()
    for key in keys:
        yield key, seen[key]
        seen[key] += 1


def keyed_variables(variables: Iterable[Any], owner: str = "") -> dict[str, Any]:
    """The variables by key. Only namesakes depend on their order."""
    listed = list(variables)
    keys = count_namesakes(map(variable_key, listed))
    return {f"{owner}{key}#{number}": x for (key, number), x in zip(keys, listed, strict=True)}


def subclasses(cls: type) -> list[type]:
    """The class itself, and all that derive from it so far."""
    children: list[type] = type.__subclasses__(cls)
    return [cls, *(each for child in children for each in subclasses(child))]


class UnnamedCalls:
    """Counts unnamed collectives, so that a backward pass can say whose gradient it sends.

    The counts may differ between ranks, as after a join or on a newcomer. The age of a call, which
    is the number of calls since, does not.
    """

    _PERIOD = 1 << 31  # A ticket fits an int32.

    def __init__(self) -> None:
        self._counts: collections.Counter[int | None] = collections.Counter()

    def ticket(self, process_set: ProcessSet) -> int:
        """Counts one call."""
        self._counts[process_set.process_set_id] += 1
        return self._counts[process_set.process_set_id] % self._PERIOD

    def age(self, process_set: ProcessSet, ticket: int) -> int:
        return (self._counts[process_set.process_set_id] - ticket) % self._PERIOD
