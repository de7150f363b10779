"""Deep copies that take over the memory of the copy before, so that a commit allocates nothing."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

from horovod.common.array_kinds import KINDS, ArrayKind

_ATOMS = {int, float, bool, str, bytes, type(None)}


def deep_copy(value: Any, memo: dict[int, Any] | None = None) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except RuntimeError:
        # PyTorch refuses to copy a tensor that has a history, such as a loss, but pickles it.
        import cloudpickle

        return cloudpickle.loads(cloudpickle.dumps(value))


class _Plan:
    """Which buffer each array goes into."""

    def __init__(self, kinds: Mapping[type, ArrayKind]) -> None:
        self._kinds = kinds
        self._buffers: dict[Hashable, Any] = {}
        self._seen: set[int] = set()  # Containers that have been visited, and buffers in use.
        self.memo: dict[int, Any] = {}
        self.fills: dict[ArrayKind, list[tuple[Any, Any]]] = {kind: [] for kind in kinds.values()}

    def visit(self, old: Any, new: Any) -> None:
        if kind := self._kinds.get(type(new)):
            if kind.is_plain(new):
                self.memo[id(new)] = self._buffer_for(kind, old, new)
        elif isinstance(new, dict | list | tuple) and id(new) not in self._seen:
            self._seen.add(id(new))
            olds = dict(enumerate(old)) if isinstance(old, list | tuple) else old
            olds = olds if isinstance(olds, dict) else {}
            for key, child in new.items() if isinstance(new, dict) else enumerate(new):
                if type(child) not in _ATOMS:
                    self.visit(olds.get(key), child)

    def _buffer_for(self, kind: ArrayKind, old: Any, new: Any) -> Any:
        if (buffer := self._buffers.get(identity := kind.identity(new))) is None:
            is_free = type(old) is type(new) and id(old) not in self._seen and kind.is_plain(old)
            buffer = old if is_free and kind.fits(old, new) else kind.buffer_for(new)
            self._buffers[identity] = buffer
            self._seen.add(id(buffer))
            self.fills[kind].append((buffer, new))
        return buffer


def retake(previous: Any, value: Any, kinds: Mapping[type, ArrayKind] = KINDS) -> Any:
    """Returns a deep copy of `value`, and spoils `previous`, which must be such a copy.

    An array in dicts, lists and tuples goes into the one at the same place in `previous`, if that
    fits. Nothing is overwritten unless all else could be copied.
    """
    plan = _Plan(kinds)
    plan.visit(previous, value)
    result = deep_copy(value, plan.memo)
    for kind, fills in plan.fills.items():
        for buffer, array in fills:
            kind.fill(buffer, array)
        kind.publish([buffer for buffer, _ in fills])
    return result
