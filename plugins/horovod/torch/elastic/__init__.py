"""Elastic training with PyTorch. See docs/elastic.md."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from horovod.common import elastic
from horovod.common.runtime import is_elastic
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]

if is_elastic():
    # Making an optimizer imports this, which takes seconds. After init(), all ranks would wait.
    import torch._dynamo  # noqa: F401


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Makes func(state, ...) start again from the last commit after a failure or a resize."""
    if not torch.distributed.is_available():
        return elastic.run(func)
    from horovod.torch.distributed.renewal import Renewal

    @functools.wraps(func)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        renewal = Renewal()

        def start(*args: Any, **kwargs: Any) -> Any:
            renewal.drop_outdated_group()
            return func(*args, **kwargs)

        return elastic.run_fn(elastic.unwrapping_failures(start), renewal.reset)(*args, **kwargs)

    return wrapper
