import pytest

from harness import wait_until
from horovod.data import AsyncDataLoaderMixin, BaseDataLoader


class Numbers(BaseDataLoader):
    def __init__(self, numbers):
        self.numbers, self.read = numbers, 0

    def _iterate(self):
        for number in self.numbers:
            self.read += 1
            yield 12 // number

    def _process_batch(self, batch):
        return -batch


class AsyncNumbers(AsyncDataLoaderMixin, Numbers):
    pass


@pytest.mark.parametrize("ahead", [0, 1, 64])
def test_each_epoch_has_every_batch_and_errors_arrive_in_order(ahead):
    loader = AsyncNumbers(ahead, numbers=[1, 2, 3])
    assert [*iter(loader)] == [*iter(loader)] == [*iter(Numbers([1, 2, 3]))] == [-12, -6, -4]
    batches = iter(AsyncNumbers(ahead, numbers=[4, 0]))
    assert next(batches) == -3
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_the_loaders_own_arguments_may_follow_with_or_without_the_debug_flag():
    assert [*iter(AsyncNumbers(2, False, [6]))] == [*iter(AsyncNumbers(2, [6]))] == [-2]


def test_it_reads_only_so_far_ahead():
    loader = AsyncNumbers(async_loader_queue_size=3, numbers=range(1, 100))
    batches = iter(loader)
    next(batches)
    wait_until(lambda: loader.read == 4, "the reader")
    loader.close_async_loader()
    assert loader.read == 4
