"""Data loaders that need no framework."""

import collections
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_END = object()


class BaseDataLoader:
    """Subclasses define _iterate(), which yields one epoch's batches, and __len__()."""

    def __len__(self) -> int:
        raise NotImplementedError

    def _iterate(self) -> Iterator[Any]:
        raise NotImplementedError

    def _process_batch(self, batch: Any) -> Any:
        return batch

    def __iter__(self) -> Iterator[Any]:
        return map(self._process_batch, self._iterate())


class AsyncDataLoaderMixin:
    """Reads batches ahead in a thread. List it before the loader among a class's bases."""

    def __init__(self, async_loader_queue_size: int = 64, *args: Any, **kwargs: Any) -> None:
        """A bool after the size is Horovod's `debug_data_loader`. The rest is the loader's."""
        if args and isinstance(args[0], bool) and "debug_data_loader" not in kwargs:
            args = args[1:]
        self.async_loader_queue_size = async_loader_queue_size
        self._reader: ThreadPoolExecutor | None = None
        kwargs.pop("debug_data_loader", None)
        super().__init__(*args, **kwargs)

    def close_async_loader(self) -> None:
        if self._reader:
            self._reader.shutdown(cancel_futures=True)

    def __iter__(self: Any) -> Iterator[Any]:
        self.close_async_loader()
        batches = iter(self._iterate())
        if self.async_loader_queue_size < 1:
            yield from map(self._process_batch, batches)
            return
        reader = self._reader = ThreadPoolExecutor(max_workers=1)
        ahead: collections.deque[Any] = collections.deque()
        try:
            while True:
                while len(ahead) <= self.async_loader_queue_size:
                    ahead.append(reader.submit(next, batches, _END))
                if (batch := ahead.popleft().result()) is _END:
                    return
                yield self._process_batch(batch)
        finally:
            reader.shutdown(wait=False, cancel_futures=True)
