"""Keras 3 and Keras 2 can be loaded side by side, so each object is asked which it belongs to."""

import importlib
import json
import os
import sys
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

from horovod.common.array_kinds import view_of


def default_keras() -> Any:
    """The Keras package that the program uses, for calls that pass no Keras object."""
    legacy = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
    keras = importlib.import_module("keras")
    # Before TensorFlow 2.16, Keras 2 is `keras` itself.
    if is_keras_2(keras) or not (legacy or "tf_keras" in sys.modules):
        return keras
    return importlib.import_module("tf_keras")


def keras_for_file(path: Any) -> Any:
    """The Keras package that wrote a saved model, or the default one if the file does not say."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if json.loads(archive.read("metadata.json"))["keras_version"].startswith("3."):
                return importlib.import_module("keras")
    return default_keras()


def keras_of(thing: Any) -> Any:
    packages = {cls.__module__.partition(".")[0] for cls in type(thing).__mro__}
    return sys.modules["tf_keras"] if "tf_keras" in packages else importlib.import_module("keras")


def is_keras_2(keras: Any) -> bool:
    return bool(keras.__version__.startswith("2."))


def adapter(keras: Any) -> Any:
    """hvd's module for the framework that this Keras runs on."""
    backend = keras.backend.backend()
    if backend not in ("tensorflow", "torch", "jax"):
        raise ImportError(f"set KERAS_BACKEND to tensorflow, torch or jax, not {backend}")
    return importlib.import_module(f"horovod.{backend}")


def keep_xla_off() -> None:
    """With a GPU, Keras 3 takes jit_compile="auto" to mean XLA, which can't run our kernels.

    This holds for every model, since compile() can't see what a custom train_step() will call.
    """
    keras = sys.modules.get("keras")
    if keras and not is_keras_2(keras) and keras.backend.backend() == "tensorflow":
        keras.Model._resolve_auto_jit_compile = lambda self: False


def _graph_backend() -> Any:
    """Keras 2's back end if it runs in a v1 graph, where only its session reaches variables."""
    keras = sys.modules.get("tf_keras") or sys.modules.get("keras")
    if keras and is_keras_2(keras):
        is_eager = sys.modules["tensorflow"].compat.v1.executing_eagerly_outside_functions()
        return None if is_eager else keras.backend
    return None


def read_variables(variables: Sequence[Any]) -> list[Any]:
    backend = _graph_backend()
    return backend.batch_get_value(variables) if backend else [x.numpy() for x in variables]


def view_variables(variables: Sequence[Any]) -> list[Any]:
    """Like read_variables(), but the arrays may be the variables' own memory."""
    if _graph_backend():
        return read_variables(variables)
    if variables and hasattr(getattr(variables[0], "_value", None), "detach"):
        importlib.import_module("horovod.torch.array_kind")
    return [*map(view_of, variables)]


def write_variables(variables: Sequence[Any], values: Iterable[Any]) -> None:
    pairs = zip(variables, values, strict=True)
    if backend := _graph_backend():
        backend.batch_set_value(list(pairs))
    else:
        for variable, value in pairs:
            variable.assign(value)


def scale_variables(variables: Sequence[Any], factor: float) -> None:
    values = read_variables(variables) if _graph_backend() else variables
    write_variables(variables, (value * factor for value in values))


def inner_of(optimizer: Any) -> Any:
    """The optimizer within a LossScaleOptimizer. Any other optimizer is returned as it is."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def listed_variables(optimizer: Any) -> list[Any]:
    """Keras 2's legacy optimizers have a method where the others have a property."""
    listed = optimizer.variables
    return list(listed if isinstance(listed, list) else listed())


def without_tables(weights: Iterable[Any]) -> list[Any]:
    """Keras 2 lists a lookup layer's vocabulary among the weights, though it is no variable."""
    return [weight for weight in weights if not hasattr(weight, "get_tensors")]


def local_accumulators(optimizer: Any) -> list[Any]:
    """The variables that hold this rank's own sums of a step's earlier passes.

    Within a LossScaleOptimizer, only a sharded optimizer sums gradients that are not reduced yet.
    """
    if getattr(inner_of(optimizer), "_hvd_sharded", False):
        optimizer = inner_of(optimizer)
    return list(getattr(optimizer, "_accumulated_gradients", ()))
