"""Horovod's API for Keras 3, on TensorFlow, PyTorch or JAX, and for Keras 2. See docs/keras.md."""

# ruff: noqa: E402, F401, F403

from horovod.common import frameworks

try:
    frameworks.require("keras")
except ModuleNotFoundError as error:
    backend = (error.name or "").partition(".")[0]
    if backend not in ("tensorflow", "torch", "jax"):
        raise
    raise ModuleNotFoundError(
        f"Keras needs its back end: pip install {backend}, or set KERAS_BACKEND to another",
        name=backend,
    ) from error

from horovod.common.basics import *
from horovod.common.objects import allgather_object, broadcast_object
from horovod.keras import callbacks, elastic
from horovod.keras.functions import *
