"""Turns a commit's values into a pickle and named tensors, and back."""

import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from horovod.common.array_kinds import KINDS, ArrayKind, HostArray, kind_of, named_arrays
from horovod.common.durable.commits import DTYPE_NAMES

_PROTOCOL = 5
_STORED_DTYPES = set(DTYPE_NAMES.values())


def _is_tensor(value: Any) -> bool:
    kind = kind_of(value)
    return kind is not None and kind.dtype_name(value) in _STORED_DTYPES


def _is_named_by_script(value: Any) -> bool:
    if not isinstance(value, type | types.FunctionType) or value.__module__ != "__main__":
        return False
    found: Any = sys.modules["__main__"]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def dumps(value: Any, refer: Callable[[Any], Hashable]) -> bytes:
    """`refer` gives what to store in place of an object, or None to store the object."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        persistent_id = staticmethod(refer)

        # A copy of the script's class would not be the class that the next run compares with.
        def reducer_override(self, item: Any) -> Any:
            return NotImplemented if _is_named_by_script(item) else super().reducer_override(item)

    file = io.BytesIO()
    Pickler(file, _PROTOCOL).dump(value)
    return file.getvalue()


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, resolve: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


class TensorNames:
    """Gives each tensor one name: its first path, or a number if it lies inside an object."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        self.tensors: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        for path, array in named_arrays(checkpoint):
            if _is_tensor(array):
                self.name(array, path.encode(errors="backslashreplace").decode())

    def name(self, array: Any, wanted: str = "unnamed") -> str:
        if id(array) not in self._names:
            while wanted in self.tensors or wanted == "__metadata__":  # That is safetensors' own.
                wanted += f"#{len(self.tensors)}"
            self._names[id(array)], self.tensors[wanted] = wanted, array
        return self._names[id(array)]

    def pack(self, value: Any) -> bytes:
        """Returns the pickle, and adds to `tensors` those that it meets."""

        def refer(item: Any) -> Hashable:
            if not _is_tensor(item):
                return None
            kind = KINDS[type(item)]
            return self.name(item), kind.name, kind.details(item)

        return dumps(value, refer)


def kind_named(name: str) -> ArrayKind:
    if name == "torch":
        importlib.import_module("horovod.torch.array_kind")
    return next(kind for kind in KINDS.values() if kind.name == name)


def tensor_maker(tensors: Mapping[str, HostArray], as_stored: bool = True) -> Callable[[Any], Any]:
    """Resolves pack()'s references. Without `as_stored`, all tensors are dense and on the CPU."""

    @functools.cache
    def make(reference: Any) -> Any:
        name, kind, details = reference
        return kind_named(kind).from_host(tensors[name], details if as_stored else None)

    return make
