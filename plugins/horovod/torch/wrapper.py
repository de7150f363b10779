"""An object that passes for an optimizer, and keeps none of the optimizer's attributes itself."""

import copy
import inspect
import operator
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

_ABSENT = object()


class Wrapper:
    """Precedes the optimizer's class among the bases of the class that wrap() makes.

    What a class ahead of the optimizer's defines belongs to the wrapper. Every other attribute is
    read from, set on and deleted from the original. The optimizer's methods are bound to the
    wrapper, so that one which calls `self.step()` reaches the distributed step.
    """

    # Lightning copies `vars(optimizer)` into an instance of a further subclass, which finds the
    # real wrapper here. A strong reference would make a cycle that holds the optimizer's state.
    _hvd_wrapper: ClassVar[Callable[[], Any]]
    _hvd_plain_class: ClassVar[type]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(wrapper)(...)` makes a plain optimizer, lest its `__init__` reset the original."""
        return cls._hvd_plain_class(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if _is_own(self, name):
            return object.__getattribute__(self, name)
        original = original_of(self)
        if name not in vars(original):
            on_class = _class_attribute(type(original), name)
            is_method = on_class is not _ABSENT and not inspect.isdatadescriptor(on_class)
            if is_method or name in _own_dict(self):
                return object.__getattribute__(self, name)
        return getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_stored_here(self, name):
            object.__setattr__(self, name, value)
        else:
            setattr(original_of(self), name, value)

    def __delattr__(self, name: str) -> None:
        if _is_stored_here(self, name):
            object.__delattr__(self, name)
        else:
            delattr(original_of(self), name)

    # A copy or a pickle is the plain optimizer, made as its own class would make it.

    def __copy__(self) -> Any:
        return copy.copy(original_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(original_of(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((original_of(self),), 0)


def wrap(optimizer: torch.optim.Optimizer, base: type[Wrapper], module: str, helper: Any) -> Any:
    """`helper` holds whatever the methods of `base` need, and helper_of() returns it."""
    cls: Any = type(type(optimizer).__name__, (base, type(optimizer)), {"__module__": module})
    wrapper = object.__new__(cls)
    cls._hvd_wrapper, cls._hvd_plain_class = weakref.ref(wrapper), type(optimizer)
    _own_dict(wrapper).update(_hvd_original=optimizer, _hvd_helper=helper)
    return wrapper


def original_of(wrapper: Wrapper) -> Any:
    return _own_dict(type(wrapper)._hvd_wrapper())["_hvd_original"]


def helper_of(wrapper: Wrapper) -> Any:
    return _own_dict(type(wrapper)._hvd_wrapper())["_hvd_helper"]


def _own_dict(wrapper: Wrapper) -> dict[str, Any]:
    return object.__getattribute__(wrapper, "__dict__")


def _is_stand_in(wrapper: Wrapper) -> bool:
    return type(wrapper)._hvd_wrapper() is not wrapper


def _class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _ABSENT)


def _is_own(wrapper: Wrapper, name: str) -> bool:
    if name == "__dict__":
        return _is_stand_in(wrapper)
    if name == "__class__":
        return True
    inherited = type(original_of(wrapper)).__mro__
    return any(name in vars(base) for base in type(wrapper).__mro__ if base not in inherited)


def _is_stored_here(wrapper: Wrapper, name: str) -> bool:
    """A stand-in also keeps the attributes that the original does not have."""
    return _is_own(wrapper, name) or (
        _is_stand_in(wrapper) and not hasattr(original_of(wrapper), name)
    )
