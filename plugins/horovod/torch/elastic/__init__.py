"""Elastic training with PyTorch. See docs/elastic.md."""

from horovod.common.elastic import run
from horovod.common.runtime import is_elastic
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]

if is_elastic():
    # Making an optimizer imports this, which takes seconds. After init(), all ranks would wait.
    import torch._dynamo  # noqa: F401
