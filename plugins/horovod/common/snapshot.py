"""Deep copies that take over the memory of the copy before, so that a commit allocates nothing."""

import collections
import copy
from collections.abc import Hashable, Mapping
from typing import Any

from horovod.common.array_kinds import KINDS, ArrayKind

_ATOMS = {int, float, bool, str, bytes, type(None)}
_SEQUENCES = (list, tuple)
_CONTAINERS = (dict, *_SEQUENCES)
_LATER = object()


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

    def visit(self, old: Any, new: Any) -> Any:
        """Returns the copy of `new`, or _LATER if that is left to deepcopy(), which is slower."""
        if kind := self._kinds.get(type(new)):
            if not kind.is_plain(new):
                return _LATER
            if (buffer := self._buffers.get(identity := kind.identity(new))) is None:
                fits = type(old) is type(new) and id(old) not in self._seen and kind.fits(old, new)
                buffer = self._buffers[identity] = old if fits else kind.buffer_for(new)
                self._seen.add(id(buffer))
                self.fills[kind].append((buffer, new))
            self.memo[id(new)] = buffer
            return buffer
        if isinstance(new, _CONTAINERS) and id(new) not in self._seen:
            self._seen.add(id(new))
            self._visit_items(old, new)
        return self.memo.get(id(new), _LATER)

    def _visit_items(self, old: Any, new: Any) -> None:
        olds = dict(enumerate(old)) if isinstance(old, _SEQUENCES) else old
        olds = olds if isinstance(olds, dict) else {}
        copies, is_whole = {}, type(new) is dict
        for key, child in new.items() if isinstance(new, dict) else enumerate(new):
            if type(child) not in _ATOMS:
                child = self.visit(olds.get(key), child)
            copies[key] = child
            is_whole = is_whole and child is not _LATER and type(key) in _ATOMS
        if is_whole:
            self.memo[id(new)] = copies
        elif type(new) is collections.OrderedDict:  # A state_dict has a dict for each submodule.
            self.visit(None, vars(new).get("_metadata"))


def retake(previous: Any, value: Any, kinds: Mapping[type, ArrayKind] = KINDS) -> Any:
    """Returns a deep copy of `value`, and spoils `previous`, which must be such a copy.

    An array in dicts, lists and tuples goes into the one at the same place in `previous`, if that
    fits. Nothing is overwritten unless all else could be copied.
    """
    plan = _Plan(kinds)
    plan.visit(previous, value)
    result = deep_copy(value, plan.memo)
    for kind, fills in plan.fills.items():
        if fills:
            kind.fill(*map(list, zip(*fills, strict=True)))
    return result
