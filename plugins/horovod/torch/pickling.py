"""Broadcasts a value that holds large tensors, or refers to objects that every rank has."""

import io
import pickle
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from horovod.common.constants import BROADCAST, DTYPES, GLOBAL_SET_ID, NO_REDUCTION
from horovod.common.objects import broadcast_object
from horovod.common.runtime import runtime
from horovod.torch.tensors import name_of, resolved

# Well below libhvd's limit on operations in flight.
_BATCH = 4096

Known = Mapping[Hashable, object]


def broadcast_in_place(named: Iterable[tuple[str, Tensor]], root_rank: int) -> None:
    """All ranks must give the same names, in any order."""
    pairs = list(named)
    if len(pairs) > _BATCH:  # The ranks' batches must hold the same names.
        pairs.sort(key=lambda pair: pair[0])
    session, settings = runtime.session, (GLOBAL_SET_ID, *NO_REDUCTION, root_rank)
    for start in range(0, len(pairs), _BATCH):
        batch = pairs[start : start + _BATCH]
        session.wait_all([session.submit(BROADCAST, t, t, name, *settings) for name, t in batch])


class _Blank(NamedTuple):
    """What a receiver needs to allocate a dense tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    neighbour: Hashable  # The key of a known tensor on the same GPU.


def _device(device_type: str, neighbour: Hashable, known: Known) -> Any:
    return getattr(known.get(neighbour), "device", device_type)


class _Outline:
    """Pickles as the bytes of `value` and the blanks of its dense tensors, which it sets aside.

    The work is done in __reduce__(), so that broadcast_object() tells all ranks of a failure.
    """

    def __init__(self, value: Any, known: Known) -> None:
        self._value = value
        self._keys = {id(item): key for key, item in known.items()}
        self._neighbours = {t.device: key for key, t in known.items() if isinstance(t, Tensor)}
        # By id. Holding the tensor keeps its id from being used again.
        self._records: dict[int, tuple[Tensor, tuple[Any, ...]]] = {}
        self._blanks: list[_Blank] = []
        self.tensors: list[Tensor] = []

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        class Pickler(cloudpickle.Pickler):
            persistent_id = staticmethod(self._record)

        file = io.BytesIO()
        Pickler(file).dump(self._value)
        return tuple, ([file.getvalue(), self._blanks],)

    def _record(self, item: Any) -> tuple[Any, ...] | None:
        if id(item) in self._keys:
            return "known", self._keys[id(item)]
        if not isinstance(item, Tensor) or is_lazy(item) or item.is_meta:
            return None
        if id(item) not in self._records:
            self._records[id(item)] = item, self._set_aside(item)
        return self._records[id(item)][1]

    def _set_aside(self, tensor: Tensor) -> tuple[Any, ...]:
        import cloudpickle

        place = tensor.device.type, None if tensor.is_cpu else self._neighbours.get(tensor.device)
        if tensor.layout != torch.strided or name_of(tensor.dtype) not in DTYPES:
            return "pickled", len(self._records), cloudpickle.dumps(tensor.cpu()), *place
        values = resolved(tensor.detach())
        self.tensors.append(values.contiguous() if 0 in values.stride() else values)
        self._blanks.append(
            _Blank(tuple(tensor.shape), dense_strides(values), tensor.dtype, *place)
        )
        kind = "parameter" if isinstance(tensor, Parameter) else "dense"
        return kind, len(self._records), len(self.tensors) - 1, tensor.requires_grad


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a copy. Fused optimizers rely on state that is laid out like its parameter."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def _unpickle(data: bytes, tensors: list[Tensor], known: Known) -> Any:
    made: dict[int, Tensor] = {}

    def make(kind: str, details: list[Any]) -> Tensor:
        if kind == "pickled":
            pickled, device_type, neighbour = details
            return pickle.loads(pickled).to(_device(device_type, neighbour, known))
        index, requires_grad = details
        if kind == "parameter":
            return Parameter(tensors[index], requires_grad)
        return tensors[index].requires_grad_(requires_grad)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, record: Any) -> object:
            kind, key, *details = record
            if kind == "known":
                return known[key]
            if key not in made:
                made[key] = make(kind, details)
            return made[key]

    return Unpickler(io.BytesIO(data)).load()


def broadcast_value(value: Any, root_rank: int, name: str, known: Known) -> Any:
    """Like broadcast_object(), but tensors go straight from device to device.

    Where the root's value refers to one of its `known` objects, the result refers to this rank's
    object of the same key.
    """
    is_root = runtime.topology.rank == root_rank
    if is_root:
        tensors = broadcast_object(_Outline(value, known), root_rank, name).tensors
    else:
        data, blanks = broadcast_object(None, root_rank, name)
        tensors = [
            torch.empty_strided(shape, strides, dtype=dtype, device=_device(kind, near, known))
            for shape, strides, dtype, kind, near in blanks
        ]
    broadcast_in_place(((f"{name}.{i}", tensor) for i, tensor in enumerate(tensors)), root_rank)
    return value if is_root else _unpickle(data, tensors, known)
