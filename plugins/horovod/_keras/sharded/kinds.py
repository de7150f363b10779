"""Which optimizers can be sharded in which way, and which of their variables are slots."""

from typing import Any

import keras

from horovod._keras.sharded import backends
from horovod.common.gradients import Reduction

_ELEMENTWISE = {
    *("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop", "SGD"),
    "ScheduleFreeAdamW",
}
_PER_VARIABLE = {"Adafactor", "Lamb", "Muon"}
# These see all gradients at once, and so may combine those of several variables.
_METHODS_OVER_ALL = (
    *("apply", "apply_gradients", "stateless_apply"),
    *("_backend_apply_gradients", "_backend_update_step", "_clip_gradients"),
)
# Keras works on these outside the update, so each rank keeps them whole.
_WHOLE_LISTS = "_model_variables_moving_average", "_accumulated_gradients"


def _built_in_name(cls: type) -> str | None:
    """None for a subclass, which may update in any way."""
    return cls.__name__ if cls.__module__.startswith("keras.src.") else None


def is_elementwise(cls: type) -> bool:
    return _built_in_name(cls) in _ELEMENTWISE


def has_constant_slots(cls: type) -> bool:
    """Whether build() fills each slot with one number, and then leaves it alone."""
    return _built_in_name(cls) in (_ELEMENTWISE | _PER_VARIABLE) - {"ScheduleFreeAdamW"}


def refusal(cls: type, reason: str) -> ValueError:
    return ValueError(f"{cls.__name__} can't be used with sharded=True: {reason}")


def check_class(cls: type) -> None:
    if _built_in_name(cls) in _ELEMENTWISE | _PER_VARIABLE:
        return
    for name in _METHODS_OVER_ALL:
        if getattr(cls, name, None) is not getattr(keras.optimizers.Optimizer, name, None):
            raise refusal(cls, f"it has a {name}() of its own, which may need all the gradients")


def check_variables(cls: type, variables: list[Any]) -> None:
    if backends.is_spread_over_devices():
        raise refusal(cls, "keras.distribution or tf.distribute is in use")
    for variable in variables:
        if getattr(variable, "overwrite_with_gradient", False):
            raise refusal(cls, f"{variable.path} is overwritten with its gradient, as in float8")


def check_step(cls: type, optimizer: Any, reduction: Reduction, is_loss_scaled: bool) -> None:
    """For the settings that a program may change after it has wrapped the optimizer."""
    if reduction.is_compressed and (is_loss_scaled or optimizer.loss_scale_factor):
        raise refusal(
            cls, "under loss scaling, compression would round the gradients after their unscaling"
        )
    if optimizer.global_clipnorm and any(map(reduction.is_local, optimizer._trainable_variables)):
        raise refusal(cls, "with local variables, global_clipnorm has another norm on each rank")


def find_slots(cls: type, optimizer: Any) -> dict[int, int]:
    """The place of each slot's variable, by the slot's index in optimizer.variables.

    An optimizer keeps each kind of slot in a list that has one entry for each variable.
    """
    own, count = vars(optimizer), len(optimizer._trainable_variables)
    places = {
        id(slot): place
        for name, listed in own.items()
        if isinstance(listed, list) and len(listed) == count
        if name not in ("_variables", "_trainable_variables", *_WHOLE_LISTS)
        for place, slot in enumerate(listed)
    }
    common = [own["_iterations"], own["_learning_rate"]]
    common += [it for name in _WHOLE_LISTS for it in own.get(name, ())]
    if _built_in_name(cls) == "Nadam":  # It depends only on the number of steps.
        common.append(own["_u_product"])
    known = places.keys() | set(map(id, common))
    for variable in optimizer.variables:
        if id(variable) not in known:
            raise refusal(
                cls,
                f"its variable {variable.path} is in no list that has one slot for each weight, "
                "so it may depend on all of them",
            )
    return {i: places[id(it)] for i, it in enumerate(optimizer.variables) if id(it) in places}
