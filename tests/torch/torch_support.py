"""What the PyTorch tests share. HVD_TEST_DEVICE=cuda runs them on a GPU."""

import os

import pytest
import torch

import horovod.torch as hvd

DEVICE = os.environ.get("HVD_TEST_DEVICE", "cpu")
CASE_TIMEOUT = 30 if DEVICE == "cuda" else 120
PAIR = "localhost:2"
TWO_HOSTS = "localhost:1,127.0.0.1:1"
UNEVEN = "localhost:2,127.0.0.1:1"
FOUR = "localhost:1,127.0.0.1:2,127.0.0.2:1"


_device = DEVICE  # With its index, since a new thread would take GPU 0.


def start():
    global _device
    hvd.init(process_sets="dynamic")
    if DEVICE == "cuda":
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
        _device = torch.device(DEVICE, torch.cuda.current_device())
        torch.backends.cudnn.allow_tf32 = False


def pytorch_from(version):
    return torch.__version__ >= version


def require_pytorch(version, wanted=True):
    """For a case that uses what PyTorch itself has only since that version."""
    if wanted and not pytorch_from(version):
        pytest.skip(f"needs PyTorch {version}")


def tensor(values, dtype=None, **options):
    return torch.tensor(values, dtype=dtype, device=_device, **options)


def sample(rank, shape, dtype=torch.float32):
    """Small integers that any rank can reproduce, so that sums are exact in every dtype."""
    generator = torch.Generator().manual_seed(rank)
    low, high = (0, 2) if dtype == torch.bool else (-3 * dtype.is_signed, 4)
    values = torch.randint(low, high, shape, generator=generator)
    if dtype.is_complex:
        values = values + 1j * torch.randint(low, high, shape, generator=generator)
    return values.to(dtype).to(_device)


def samples(shape, dtype=torch.float32):
    return [sample(rank, shape, dtype) for rank in range(hvd.size())]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_on_all_ranks(tensors):
    for each in tensors:
        assert_equal(hvd.broadcast(each.detach(), 0), each.detach())


def assert_job_goes_on():
    total = hvd.allreduce(tensor([hvd.rank() + 1.0]), op=hvd.Sum)
    assert total.item() == hvd.size() * (hvd.size() + 1) / 2
