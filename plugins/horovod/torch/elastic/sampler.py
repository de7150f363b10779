"""A sampler that divides the rest of an epoch anew when the ranks change."""

import itertools
import random
from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from horovod.common.runtime import runtime


class ElasticSampler(Sampler):
    """Call record_batch() after each batch, and set_epoch() after each epoch."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch from its beginning."""
        self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has processed `batch_size` more samples."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Divides the samples that remain among the current ranks."""
        self.num_replicas, self.rank = runtime.topology.size, runtime.topology.rank
        self._skipped = min(self.processed_num, len(self.dataset))
        self.num_samples = -((self._skipped - len(self.dataset)) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    @property
    def remaining_indices(self) -> list[int]:
        """As of the last reset(). Computed on demand, since shuffling a large dataset is slow."""
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        return order[self._skipped :]

    def __iter__(self) -> Iterator[int]:
        padded = itertools.cycle(self.remaining_indices)
        return itertools.islice(padded, self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples
