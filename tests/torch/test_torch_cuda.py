"""What only a GPU has: streams, the caching allocator and work that outlives its call.

The cases run on the fake driver, and with HVD_TEST_DEVICE=cuda on a real GPU too.
"""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_support import (
    CASE_TIMEOUT,
    DEVICE,
    PAIR,
    TWO_HOSTS,
    assert_equal,
    assert_job_goes_on,
    assert_same_on_all_ranks,
    samples,
    start,
    tensor,
)

import horovod.torch as hvd
from harness import CaseTable, Layout, fake_torch_gpu, run, run_command

ON_A_GPU = (
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU and HVD_TEST_DEVICE=cuda"),
)

EXPANDABLE = Layout(
    "expandable-segments",
    TWO_HOSTS,
    {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "HVD_GPU_OVERLAP": "1"},
    ON_A_GPU,
)
FAKE_HOSTS = fake_torch_gpu.layout("two-hosts", TWO_HOSTS)
table = CaseTable(
    Layout(PAIR, PAIR, marks=ON_A_GPU),
    EXPANDABLE,
    FAKE_HOSTS,
    fake_torch_gpu.layout("one-host", PAIR, extended=True),
    fake_torch_gpu.layout("one-gpu", PAIR, extended=True, HVD_FAKE_GPU="gpus=1"),
    setup=start,
    case_timeout=CASE_TIMEOUT,
)
LARGE = (1 << 16,) if "HVD_FAKE_GPU" in os.environ else (6 << 20,)


def delay_the_stream(milliseconds=50):
    torch.cuda._sleep(milliseconds * 2_000_000)


def late_copy(values):
    """A tensor that holds the right values only once the current stream has caught up."""
    copy = torch.full_like(values, torch.nan)
    delay_the_stream()
    return copy.copy_(values)


COLLECTIVES = {
    "allreduce": (lambda x: hvd.allreduce_async(x, op=hvd.Sum), sum),
    "allgather": (hvd.allgather_async, torch.cat),
    "broadcast": (lambda x: hvd.broadcast_async(x, 1), lambda everyone: everyone[1]),
}


@table.case(collective=COLLECTIVES)
def test_side_streams(collective):
    submit, expected = collective
    everyone, producer, consumer = samples(LARGE), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        handle = submit(late_copy(everyone[hvd.rank()]))
    with torch.cuda.stream(consumer):
        output = hvd.synchronize(handle)
        seen = output.clone()
    torch.cuda.synchronize()
    assert_equal(seen, expected(everyone))


@table.case(collective=COLLECTIVES)
def test_the_allocator_may_reuse_an_input_at_once(collective):
    submit, expected = collective
    everyone, outputs = samples(LARGE), []
    for _ in range(3):
        if hvd.rank() == 0:
            delay_the_stream()
        outputs.append(hvd.synchronize(submit(everyone[hvd.rank()].clone())))
        torch.full(LARGE, torch.nan, device=DEVICE)
    assert_equal(outputs, [expected(everyone)] * 3)


@table.case
def test_the_caller_does_not_wait_for_the_gpu():
    values = tensor([1.0])
    assert hvd.allreduce_(values, name="early", op=hvd.Sum).item() == 2
    delay_the_stream(1000)
    hvd.allreduce_(values, name="early", op=hvd.Sum)
    assert not torch.cuda.current_stream().query()
    assert values.item() == 4


@table.case
def test_gradients_from_several_streams():
    weights = [nn.Parameter(torch.zeros(1000, device=DEVICE)) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1))
    main, streams = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in weights]
    for step in range(1, 4):
        optimizer.zero_grad()
        losses = []
        for weight, stream in zip(weights, streams, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                scaled = weight * (step * (2 * hvd.rank() + 1))
                if weight is weights[-1]:  # This hook runs first, but its stream ends last.
                    scaled.register_hook(lambda _: delay_the_stream())
                losses.append(scaled.sum())
            main.wait_stream(stream)
        sum(losses).backward()
        optimizer.step()
    assert torch.cat(weights).unique().tolist() == [-12]


@table.case
def test_a_model_that_is_partly_on_the_cpu():
    near, far = nn.Parameter(tensor(0.0)), nn.Parameter(torch.tensor(0.0))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([near, far], lr=1), groups=1)
    ((near + 2 * far.to(DEVICE)) * 2 * hvd.rank()).backward()
    optimizer.step()
    assert (near.item(), far.item()) == (-1, -2)


@table.case
def test_mixed_precision_keeps_the_replicas_equal():
    torch.manual_seed(hvd.rank())
    model = nn.Sequential(nn.Conv2d(3, 8, 3), hvd.SyncBatchNorm(8), nn.ReLU(), nn.Conv2d(8, 2, 1))
    model.to(DEVICE, memory_format=torch.channels_last)
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), 0.03, fused=True))
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20)
    batch, losses = torch.randn(4, 3, 9, 9, device=DEVICE), []
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = model(batch).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert_same_on_all_ranks(model.state_dict().values())


@table.case
def test_devices_must_agree():
    with pytest.raises(ValueError, match="CPU"):
        hvd.grouped_allreduce([tensor([1.0]), torch.ones(1)])
    with pytest.raises(hvd.HorovodInternalError, match="(?is)place.*(gpu|cuda)"):
        hvd.allreduce(torch.ones(1, device=DEVICE if hvd.rank() else "cpu"), name="place")
    assert_job_goes_on()


@table.case(layouts=[EXPANDABLE, FAKE_HOSTS])
def test_adasum_between_hosts():
    orthogonal = tensor([3.0, 0.0] if hvd.rank() else [0.0, 5.0])
    assert hvd.allreduce(orthogonal, op=hvd.Adasum).tolist() == [3, 5]


def lose_a_rank_with_work_queued():
    start()
    values = torch.ones(LARGE, device=DEVICE)
    assert_job_goes_on()
    if hvd.rank() == 1:
        delay_the_stream(3000)
    with pytest.raises(hvd.HorovodInternalError) as caught:
        hvd.allreduce_(values)
        if hvd.rank() == 1:  # The other rank's stream now waits for this one's data.
            os.kill(os.getpid(), signal.SIGKILL)
        torch.cuda.synchronize()
        hvd.allreduce_(values)
    return str(caught.value), torch.ones(5, device=DEVICE).sum().item()


@pytest.mark.parametrize("hosts", [PAIR, TWO_HOSTS])
@pytest.mark.parametrize(
    "env",
    [
        pytest.param({}, id="real", marks=ON_A_GPU),
        pytest.param(
            fake_torch_gpu.environment(),
            id="fake",
            marks=[fake_torch_gpu.needed, pytest.mark.extended],
        ),
    ],
)
def test_a_survivor_can_use_its_gpu(hosts, env):
    result = run(lose_a_rank_with_work_queued, hosts=hosts, env=env, check=False, timeout=60)
    assert len(result.values) == 1, result.output
    message, total = result.values[0]
    assert "rank 1" in message and total == 5


@fake_torch_gpu.needed
@pytest.mark.extended
@pytest.mark.parametrize(
    "area", ["collectives", "derivatives", "distributed", "optimizer", "sharded", "training"]
)
def test_the_other_tests_pass_on_two_fake_gpus(area):
    file = Path(__file__).with_name(f"test_torch_{area}.py")
    has_no_pair = area in ("derivatives", "sharded")
    layouts = "localhost" if has_no_pair else f"{PAIR} and not 127"
    command = [sys.executable, "-m", "pytest", "-q", file, "-k", layouts]
    assert " passed" in run_command(command, env=fake_torch_gpu.environment(), timeout=900).stdout
