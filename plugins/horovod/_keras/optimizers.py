"""Turns a Keras optimizer into a distributed one."""

import functools
import importlib
from typing import Any

from horovod._keras.versions import inner_of, is_keras_2, keras_of
from horovod.common.constants import Average, Sum
from horovod.common.gradients import Reduction


class _CallableList(list[Any]):
    def __call__(self) -> list[Any]:
        return list(self)


class Distributed:
    """Mixed in ahead of the optimizer's own class."""

    _hvd_base: type
    _hvd_reduction: Reduction

    @property
    def variables(self) -> list[Any]:
        """Both a property and a method, since the versions of Keras differ."""
        own = super().variables  # type: ignore[misc]
        return _CallableList(own if isinstance(own, list) else own())

    def register_local_var(self, var: Any) -> None:
        """This variable differs between ranks, so its gradient is not reduced."""
        self._hvd_reduction.add_local(var)

    def _agree_on_passes(self, root_rank: int) -> None:
        """Makes all ranks reduce in the same pass, for optimizers that save their count."""


def distribute(
    optimizer: Any, reduction: Reduction, passes: int = 1, average_passes: bool = False
) -> Any:
    """Returns a distributed copy, or converts the optimizer itself if it already has state."""
    keras = keras_of(optimizer)
    if not all(hasattr(optimizer, method) for method in ("apply_gradients", "from_config")):
        raise ValueError(f"expected a Keras optimizer, not {type(optimizer).__name__}")
    if reduction.op not in (Average, Sum):
        raise ValueError("a Keras optimizer supports only op=Average and op=Sum")
    if passes < 1:
        raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")
    if is_distributed(optimizer):
        raise ValueError("this optimizer is distributed already")
    if not _has_state(optimizer):
        optimizer = _copy(optimizer)
    # Under loss scaling, the wrapper stays and asks the inner optimizer to reduce.
    inner = inner_of(optimizer)
    flavour = importlib.import_module(f"horovod._keras.keras{2 if is_keras_2(keras) else 3}")
    base: Any = type(inner)
    members = {"__module__": "horovod._keras", "_hvd_base": base, "_hvd_reduction": reduction}
    mixin = flavour.mixin_for(inner, passes, average_passes)
    inner.__class__ = type(base)(base.__name__, (mixin, base), members)
    _save_as_base_class(keras)
    return optimizer


def is_distributed(optimizer: Any) -> bool:
    return isinstance(inner_of(optimizer), Distributed)


def _has_state(optimizer: Any) -> bool:
    inner = inner_of(optimizer)
    return any(vars(inner).get(name) for name in ("built", "_built", "_weights"))


def _copy(optimizer: Any) -> Any:
    copy = type(optimizer).from_config(optimizer.get_config())
    source, target = inner_of(optimizer), inner_of(copy)
    for name, value in vars(source).items():
        if name.startswith("_exclude_from_weight_decay"):  # Not part of the config.
            object.__setattr__(target, name, value)
    return copy


@functools.cache
def _save_as_base_class(keras: Any) -> None:
    """Keras records a class's module, which would make saved models need hvd."""
    library: Any = importlib.import_module(f"{keras.__name__}.src.saving.serialization_lib")
    serialize = library.serialize_with_public_class

    def serialize_base(cls: type, *args: Any, **kwargs: Any) -> Any:
        return serialize(getattr(cls, "_hvd_base", cls), *args, **kwargs)

    library.serialize_with_public_class = serialize_base
