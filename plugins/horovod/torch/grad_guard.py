"""Lets an optimizer finish its reductions before Python code sees or replaces a `.grad`.

Gradients are reduced in place while backward runs. Code that then clipped or unscaled them would
work on half-reduced values, and the replicas would drift apart with no error. PyTorch has no hook
for reading `.grad`, so while an optimizer watches, the class of its parameters gets a property that
hides the built-in `.grad`. This costs nothing per parameter, and changes no parameter's type.
"""

import enum
import sys
import threading
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

_BUILT_IN = Tensor.grad
raw_grad = _BUILT_IN.__get__
set_raw_grad = _BUILT_IN.__set__


class Reader(enum.Enum):
    """The code that accesses a `.grad`."""

    OTHER = enum.auto()
    CLIPPER = enum.auto()  # torch.nn.utils.clip_grad_norm_() and clip_grad_value_().
    SCALER = enum.auto()  # GradScaler.


class Watcher(Protocol):
    def before_access(self, parameter: Tensor, reader: Reader) -> None: ...


class Hidden(Protocol):
    """A gradient that is off `.grad` because it is not whole: see sharded/partial.py."""

    gradient: Tensor
    mark: float

    def stand_in(self, reader: Reader) -> Tensor: ...
    def is_shown_by(self, value: object) -> bool: ...


_READERS = {
    "torch.nn.utils.clip_grad": Reader.CLIPPER,
    "torch.amp.grad_scaler": Reader.SCALER,
    "torch.cuda.amp.grad_scaler": Reader.SCALER,
}
# The compiler looks at gradients only for their shapes.
_COMPILER = ("torch._dynamo", "torch._subclasses")

_lock = threading.RLock()
_watchers: dict[Watcher, Collection[type]] = {}
_hiders: dict[object, Collection[type]] = {}  # These too need the property, but no notice.
_guarded: set[Any] = set()
hidden: dict[int, Hidden] = {}  # By the id of the parameter.


def any_grad(parameter: Tensor) -> Tensor | None:
    """The gradient, whole or not."""
    found = hidden.get(id(parameter))
    return found.gradient if found else raw_grad(parameter)


def _notify(parameter: Tensor, caller: FrameType) -> Reader:
    module = caller.f_globals.get("__name__", "")
    reader = _READERS.get(module, Reader.OTHER)
    in_backward = torch._C._current_graph_task_id() != -1
    if not in_backward and not module.startswith(_COMPILER):
        for watcher in list(_watchers):
            watcher.before_access(parameter, reader)
    return reader


def _get(parameter: Tensor) -> Tensor | None:
    if not _watchers and id(parameter) not in hidden:  # Another model's, between steps.
        return raw_grad(parameter)
    reader = _notify(parameter, sys._getframe(1))
    found = hidden.get(id(parameter))
    return found.stand_in(reader) if found else raw_grad(parameter)


def _set(parameter: Tensor, gradient: Tensor | None) -> None:
    if not _watchers and id(parameter) not in hidden:
        set_raw_grad(parameter, gradient)
        return
    _notify(parameter, sys._getframe(1))
    if not (found := hidden.get(id(parameter))) or not found.is_shown_by(gradient):
        set_raw_grad(parameter, gradient)
        hidden.pop(id(parameter), None)


def _delete(parameter: Tensor) -> None:
    _notify(parameter, sys._getframe(1))
    _BUILT_IN.__delete__(parameter)
    hidden.pop(id(parameter), None)


_GUARD = property(_get, _set, _delete, _BUILT_IN.__doc__)


def add_hook(
    parameter: Tensor, register: Callable[..., RemovableHandle], hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Calls one of Tensor's register methods. A frozen parameter gets the hook too: it may thaw."""
    trained = parameter.requires_grad
    handle = register(parameter.requires_grad_(True), hook)
    parameter.requires_grad_(trained)
    return handle


def watch(watcher: Watcher, classes: Collection[type]) -> None:
    with _lock:
        _watchers[watcher] = classes
        _update_classes()


def unwatch(watcher: Watcher) -> None:
    with _lock:
        if _watchers.pop(watcher, None) is not None:
            _update_classes()


def show_stand_ins(hider: object, classes: Collection[type]) -> None:
    """For as long as `hider` has hidden gradients of parameters of these classes."""
    with _lock:
        if classes:
            _hiders[hider] = classes
        elif _hiders.pop(hider, None) is None:
            return
        _update_classes()


def _update_classes() -> None:
    wanted: set[Any] = set().union(*_watchers.values(), *_hiders.values())
    for cls in wanted ^ _guarded:
        if cls in _guarded:
            del cls.grad
            _guarded.remove(cls)
        elif "grad" not in vars(cls):
            cls.grad = _GUARD
            _guarded.add(cls)
