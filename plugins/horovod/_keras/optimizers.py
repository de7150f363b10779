"""Turns a Keras optimizer into a distributed one."""

import functools
import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from horovod._keras.versions import inner_of, is_keras_2, keras_of, read_variables, write_variables
from horovod.common.agreement import on_any_rank
from horovod.common.constants import Average, Sum
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.gradients import Reduction
from horovod.common.matching import subclasses, variable_key
from horovod.common.objects import allgather_object

if TYPE_CHECKING:
    from horovod._keras.sharded.shares import Shares


class _CallableList(list[Any]):
    def __call__(self) -> list[Any]:
        return list(self)


class Distributed:
    """Mixed in ahead of the optimizer's own class."""

    _hvd_base: type
    _hvd_reduction: Reduction
    _hvd_passes: int
    _hvd_average: bool
    _hvd_sharded = False
    _hvd_factor = 1  # What Keras 3's gradients are multiplied by, to turn its average into a sum.

    @property
    def variables(self) -> list[Any]:
        """Both a property and a method, since the versions of Keras differ."""
        own = super().variables  # type: ignore[misc]
        return _CallableList(own if isinstance(own, list) else own())

    def register_local_var(self, var: Any) -> None:
        """This variable differs between ranks, so its gradient is not reduced."""
        self._hvd_reduction.add_local(var)

    def _gradient_keys(self: Any, variables: Sequence[Any]) -> list[object]:
        """Includes each variable's place in the optimizer, as a rank may pass only some of them.

        An optimizer that is not built yet will be built for exactly these variables.
        """
        places = built_places(self)
        return [
            (places.get(self._var_key(x)) if places else place, variable_key(x))
            for place, x in enumerate(variables)
        ]


def built_places(optimizer: Any) -> dict[Any, int]:
    """The place of each variable by its _var_key(). Keras 2's legacy optimizers keep none."""
    own = vars(optimizer)
    return own.get("_trainable_variables_indices") or own.get("_index_dict") or {}


def agree_on_sharding(optimizer: Any) -> None:
    own = is_sharded(optimizer)
    if all(on_any_rank("keras.sharded", own, not own)):
        raise HorovodMismatchError(
            "only some ranks have an optimizer with sharded=True: pass it on all, also to "
            "hvd.load_model()"
        )


def agree_on_passes(optimizer: Any, root_rank: int) -> None:
    """Makes all ranks reduce in the same pass of a step, even if only the root loaded a model."""
    inner = inner_of(optimizer)
    passes = count = factor = None
    if is_distributed(optimizer):
        passes, factor = inner._hvd_passes, inner._hvd_factor
        if getattr(inner, "gradient_accumulation_steps", None):
            passes, count = inner.gradient_accumulation_steps, inner._iterations.numpy()
    every = allgather_object((passes, count, factor), name="keras.passes")
    if len({each for each, _, _ in every} - {None}) > 1:
        raise HorovodMismatchError(
            f"the ranks' optimizers have different passes per step: {[x for x, _, _ in every]}"
        )
    if count is not None and every[root_rank][1] is not None:
        inner._iterations.assign(every[root_rank][1])
        # A saved model does not record that it summed its passes.
        inner._hvd_factor = max(each or 1 for _, _, each in every)


def distribute(
    optimizer: Any,
    reduction: Reduction,
    passes: int = 1,
    average_passes: bool = False,
    sharded: bool = False,
) -> Any:
    """Returns a distributed copy, or converts the optimizer itself if it already has state."""
    if not all(hasattr(optimizer, method) for method in ("apply_gradients", "from_config")):
        raise ValueError(f"expected a Keras optimizer, not {type(optimizer).__name__}")
    if reduction.op not in (Average, Sum):
        raise ValueError("a Keras optimizer supports only op=Average and op=Sum")
    if passes < 1:
        raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")
    if is_distributed(optimizer):
        raise ValueError("this optimizer is distributed already")
    if sharded and is_keras_2(keras_of(optimizer)):
        raise ValueError("sharded=True needs an optimizer of Keras 3, and this is one of Keras 2")
    if not _has_state(optimizer):
        optimizer = _copy(optimizer)
    return convert(optimizer, reduction, passes, average_passes, sharded)


def convert(
    optimizer: Any, reduction: Reduction, passes: int, average_passes: bool, sharded: bool
) -> Any:
    """Makes a plain optimizer distributed, in place."""
    keras = keras_of(optimizer)
    # Under loss scaling, the wrapper stays and asks the inner optimizer to reduce.
    inner = inner_of(optimizer)
    module = "sharded.optimizer" if sharded else "keras2" if is_keras_2(keras) else "keras3"
    flavour = importlib.import_module(f"horovod._keras.{module}")
    base: Any = type(inner)
    members = {"__module__": "horovod._keras", "_hvd_base": base, "_hvd_reduction": reduction}
    members |= {"_hvd_passes": passes, "_hvd_average": average_passes}
    mixin = flavour.mixin_for(inner, passes, average_passes)
    inner.__class__ = type(base)(base.__name__, (mixin, base), members)
    if sharded and inner.built:
        inner._shard()
    _save_as_base_class(keras)
    return optimizer


def is_distributed(optimizer: Any) -> bool:
    return isinstance(inner_of(optimizer), Distributed)


def is_sharded(optimizer: Any) -> bool:
    return is_distributed(optimizer) and bool(inner_of(optimizer)._hvd_sharded)


def shares_of(optimizer: Any) -> "Shares | None":
    """None unless the optimizer is sharded and built."""
    return getattr(inner_of(optimizer), "_hvd_shares", None)


def plain_class(optimizer: Any) -> Any:
    return optimizer._hvd_base if isinstance(optimizer, Distributed) else type(optimizer)


def from_config(cls: Any, config: dict[str, Any], keras: Any) -> Any:
    """Like cls.from_config(), and finds the program's own learning rate schedules too."""
    schedules = subclasses(keras.optimizers.schedules.LearningRateSchedule)
    own = {each.__name__: each for each in schedules if "keras.src" not in each.__module__}
    with keras.utils.custom_object_scope(own):
        return cls.from_config(dict(config))


def copy_weight_decay_exclusions(source: Any, target: Any) -> None:
    """An optimizer's config leaves out what exclude_from_weight_decay() has set."""
    for name, value in vars(source).items():
        if name.startswith("_exclude_from_weight_decay"):
            object.__setattr__(target, name, value)


def _has_state(optimizer: Any) -> bool:
    inner = inner_of(optimizer)
    return any(vars(inner).get(name) for name in ("built", "_built", "_weights"))


def _copy(optimizer: Any) -> Any:
    copy = from_config(type(optimizer), optimizer.get_config(), keras_of(optimizer))
    source, target = inner_of(optimizer), inner_of(copy)
    copy_weight_decay_exclusions(source, target)
    # The config also lacks what the program has set since it made the optimizer.
    for name, value in vars(source).items():
        if not name.startswith("_") and isinstance(value, bool | int | float | str):
            object.__setattr__(target, name, value)
    if vars(source).get("_iterations") is not None:
        write_variables([target._iterations], read_variables([source._iterations]))
    return copy


@functools.cache
def _save_as_base_class(keras: Any) -> None:
    """Makes Keras record the plain optimizer's class, so that saved models open without hvd."""
    library: Any = importlib.import_module(f"{keras.__name__}.src.saving.serialization_lib")
    serialize = library.serialize_with_public_class

    def serialize_base(cls: type, *args: Any, **kwargs: Any) -> Any:
        return serialize(getattr(cls, "_hvd_base", cls), *args, **kwargs)

    library.serialize_with_public_class = serialize_base
