"""An optimizer's variables, and how to make one optimizer hold the same variables as another."""

import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from horovod._keras.optimizers import (
    built_places,
    convert,
    copy_weight_decay_exclusions,
    from_config,
    is_distributed,
    plain_class,
)
from horovod._keras.versions import inner_of, keras_of, listed_variables
from horovod.common.matching import keyed_variables, subclasses


def _is_legacy(optimizer: Any) -> bool:
    """Keras 2's legacy optimizers make a variable's slots when they first update it."""
    return hasattr(optimizer, "_create_all_weights")


def _legacy_slots(optimizer: Any, weights: Sequence[Any]) -> dict[int, dict[str, Any]]:
    """Each weight's slots by name, by the place of the weight."""
    package = keras_of(optimizer).__name__
    key_of = importlib.import_module(f"{package}.src.optimizers.legacy.optimizer_v2")._var_key
    slots = inner_of(optimizer)._slots
    return {place: slots[key_of(x)] for place, x in enumerate(weights) if key_of(x) in slots}


def trained_places(optimizer: Any, weights: Sequence[Any]) -> list[int | None]:
    """The place in `weights` of each variable that the optimizer is built for, or None."""
    if optimizer is None:
        return []
    if _is_legacy(optimizer):
        return [*_legacy_slots(optimizer, weights)]
    inner = inner_of(optimizer)
    places = {inner._var_key(weight): place for place, weight in enumerate(weights)}
    return [places.get(key) for key in built_places(inner)]


def optimizer_variables(optimizer: Any, weights: Sequence[Any]) -> dict[str, Any]:
    """All of the optimizer's state, by keys that are the same in every process."""
    if optimizer is None:
        return {}
    inner = inner_of(optimizer)
    listed = listed_variables(optimizer)
    # Keras 2 lists neither the learning rate, nor other hyperparameters, nor the loss scale.
    named = {"learning_rate": vars(inner).get("_learning_rate"), **vars(inner).get("_hyper", {})}
    for name in ("current_loss_scale", "counter"):
        named[name] = getattr(vars(optimizer).get("_loss_scale"), name, None)
    if _is_legacy(optimizer):
        for place, slots in _legacy_slots(optimizer, weights).items():
            named |= {f"{name} of weight {place}": slot for name, slot in slots.items()}
    owner = f"{plain_class(inner).__name__} "
    found = {owner + name: each for name, each in named.items() if hasattr(each, "assign")}
    taken = set(map(id, found.values()))
    return found | keyed_variables((x for x in listed if id(x) not in taken), owner)


def build(optimizer: Any, variables: list[Any]) -> None:
    if _is_legacy(optimizer):
        optimizer._create_all_weights(variables)
    elif not getattr(optimizer, "built", False):
        optimizer.build(variables)


class Blueprint(NamedTuple):
    """All of an optimizer but the values of its variables."""

    # The class's module and name, and the config: of the inner optimizer, then of any wrapper.
    parts: list[tuple[str, str, dict[str, Any] | None]]
    trained: list[int | None]

    @staticmethod
    def of(optimizer: Any, weights: Sequence[Any]) -> "Blueprint":
        inner = inner_of(optimizer)
        parts = [inner] if inner is optimizer else [inner, optimizer]
        return Blueprint([*map(_describe, parts)], trained_places(optimizer, weights))


def _describe(optimizer: Any) -> tuple[str, str, dict[str, Any] | None]:
    cls = plain_class(optimizer)
    return cls.__module__, cls.__qualname__, _config(optimizer)


def _config(optimizer: Any) -> dict[str, Any] | None:
    """None if no config could make the optimizer again, as when its rate is a plain function."""
    own = vars(optimizer)
    settings = {"learning_rate": own.get("_learning_rate"), **own.get("_hyper", {})}
    if any(callable(x) and not hasattr(x, "get_config") for x in settings.values()):
        return None
    try:
        config = optimizer.get_config()
    except NotImplementedError:  # A learning rate schedule need not have a config.
        return None
    if "learning_rate" in config and hasattr(settings["learning_rate"], "assign"):
        config["learning_rate"] = 1.0  # A variable, whose value is sent with the others.
    return {key: value for key, value in config.items() if key not in ("name", "inner_optimizer")}


def rebuild(optimizer: Any, blueprint: Blueprint, weights: Sequence[Any]) -> None:
    """Makes the optimizer anew. It stays the same object, as the program and the model hold it."""
    if None in blueprint.trained or any(config is None for _, _, config in blueprint.parts):
        raise ValueError(
            "its optimizer differs, and that of rank 0 can't be rebuilt: it has no config, or "
            "trains variables outside the model"
        )
    keras, old = keras_of(optimizer), inner_of(optimizer)
    bases = keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer
    known = {(x.__module__, x.__qualname__): x for base in bases for x in subclasses(base)}
    fresh = None
    for module, name, config in blueprint.parts:
        if (module, name) not in known:
            raise ValueError(f"it has not imported the optimizer {module}.{name}")
        if fresh is None:
            fresh = from_config(known[module, name], config or {}, keras)
            copy_weight_decay_exclusions(old, fresh)
        else:
            fresh = known[module, name](fresh, **config or {})
    if is_distributed(optimizer):
        convert(fresh, old._hvd_reduction, old._hvd_passes, old._hvd_average, old._hvd_sharded)
    build(fresh, [weights[place] for place in blueprint.trained if place is not None])
    object.__setattr__(optimizer, "__class__", type(fresh))
    vars(optimizer).clear()
    vars(optimizer).update(vars(fresh))


def is_in_a_traced_function(optimizer: Any) -> bool:
    """Whether a tf.function steps this optimizer. It would not notice a rebuild()."""
    tf, count = sys.modules.get("tensorflow"), vars(inner_of(optimizer)).get("_iterations")
    handle = getattr(getattr(count, "_value", count), "handle", None)
    if tf is None or handle is None:
        return False
    gc.collect()
    graphs = [x for x in gc.get_objects() if issubclass(type(x), tf.__internal__.FuncGraph)]
    return any(capture is handle for graph in graphs for capture in graph.external_captures)
