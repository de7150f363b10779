"""Elastic training with PyTorch. See docs/elastic.md."""

from horovod.common.elastic import run
from horovod.common.runtime import is_elastic
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]

if is_elastic():
    # The first optimizer would load it, for seconds, after init() has made the other ranks pause.
    import torch._dynamo  # noqa: F401
