"""hvd: distributed training with the API of Horovod. Each framework has its own module."""

from typing import Any

# The Horovod release whose API this is: libraries compare it. `pip show hvd` gives hvd's own.
__version__ = "0.28.1"


def __getattr__(name: str) -> Any:
    if name == "run":
        import importlib

        return importlib.import_module("horovod.runner").run
    raise AttributeError(f"module 'horovod' has no attribute {name!r}")
