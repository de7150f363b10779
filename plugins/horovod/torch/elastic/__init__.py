"""Elastic training with PyTorch. See docs/elastic.md."""

from horovod.common.elastic import run
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]
