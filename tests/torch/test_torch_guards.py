"""The guards of PyTorch's optimizer: replicas that differ, NaNs, stragglers and slow links."""

import contextlib
import io
import math
import os
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch_support import CASE_TIMEOUT, DEVICE, UNEVEN, assert_same_on_all_ranks, start

import horovod.torch as hvd
from harness import (
    CaseTable,
    fake_nvidia,
    fake_torch_gpu,
    run,
)
from horovod.common.exceptions import HorovodGuardError
from horovod.common.guards.findings import findings

pytestmark = pytest.mark.gpu

GPUS = fake_torch_gpu.layout("guards", "localhost:2,127.0.0.1:1")
table = CaseTable(UNEVEN, setup=start, case_timeout=CASE_TIMEOUT)
EVERYWHERE = [UNEVEN, GPUS]
LAG = 10 if DEVICE == "cuda" else 1  # From a check to its verdict.


class Trainer:
    """Its parameters have names of their own, so it has a guard of its own."""

    count = 0

    def __init__(self, widths=(4, 4, 4, 4), seed=0, **options):
        Trainer.count += 1
        torch.manual_seed(seed)
        layers = [nn.Linear(a, b) for a, b in zip(widths, widths[1:], strict=False)]
        self.model = nn.Sequential(*layers).to(DEVICE)
        named = self.model.named_parameters(prefix=f"net{Trainer.count}")
        self.optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(self.model.parameters(), 0.01), named, **options
        )
        self.batch = torch.full((2, widths[0]), hvd.rank() + 1.0, device=DEVICE)

    def steps(self, count, scale=1.0, before_step=lambda: None):
        for _ in range(count):
            self.optimizer.zero_grad()
            (self.model(self.batch).square().mean() * scale).backward()
            before_step()
            self.optimizer.step()


@contextlib.contextmanager
def warnings_of_all():
    """Yields a list that gets the lines of all ranks."""
    lines, findings._said = [], set()
    with contextlib.redirect_stderr(io.StringIO()) as text:
        yield lines
    lines += "".join(hvd.allgather_object(text.getvalue())).splitlines()


@table.case(layouts=EVERYWHERE)
def test_sound_training_is_left_in_peace():
    with warnings_of_all() as lines:
        Trainer().steps(45)
    assert lines == []


@table.case(layouts=EVERYWHERE)
def test_a_forgotten_broadcast_is_found_at_once_and_reported_once():
    trainer = Trainer(seed=hvd.rank())
    with warnings_of_all() as lines:
        trainer.steps(3 + LAG)
    assert len(lines) == 1 and "ranks 0, 1, 2 have 3 versions" in lines[0]
    assert "broadcast_parameters()" in lines[0]
    with contextlib.redirect_stderr(io.StringIO()) as more:
        trainer.steps(20)
    assert not more.getvalue()


@table.case(layer=[0, 5, 11])
def test_one_flipped_bit_is_found_within_200_steps(layer):
    trainer = Trainer([256] * 13)
    trainer.steps(4)
    trainer.optimizer.param_groups[0]["lr"] = 0  # Or the others' rounding might undo it.
    with torch.no_grad():
        trainer.model[layer].weight.view(torch.int32)[200, 100] ^= hvd.rank() == 1
    with warnings_of_all() as lines:
        trainer.steps(171 + LAG)
    assert len(lines) == 1
    assert re.search(rf"differ in net\d+\.{layer}\.weight: rank 1 against the other 2$", lines[0])


@table.case
def test_a_setting_makes_a_difference_an_error():
    trainer = Trainer(seed=hvd.rank() == 2)
    with (
        mock.patch.dict(os.environ, HVD_GUARDS="error"),
        pytest.raises(HorovodGuardError, match="rank 2 against"),
    ):
        trainer.steps(3 + LAG)


@table.case
def test_a_process_set_is_guarded():
    pair = hvd.add_process_set([0, 2])
    trainer = Trainer(seed=hvd.rank(), process_set=pair)
    with warnings_of_all() as lines:
        trainer.steps(3 + LAG)
    hvd.remove_process_set(pair)
    assert len(lines) == 1 and "ranks 0, 2 have 2 versions" in lines[0]


@table.case(ahead=[1, 2, 3, 25])
def test_ranks_that_join_after_different_steps_stay_in_step(ahead):
    trainer = Trainer()
    with warnings_of_all() as lines:
        for _ in range(2):
            trainer.steps(1 + ahead * hvd.rank())
            hvd.join()
            hvd.broadcast_parameters(trainer.model.state_dict(), root_rank=2)
        trainer.steps(25)
    assert lines == []


@table.case
def test_the_order_in_memory_is_no_difference():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 2).to(
        DEVICE, memory_format=torch.channels_last if hvd.rank() else torch.contiguous_format
    )
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0), model.named_parameters()
    )
    with warnings_of_all() as lines:
        for _ in range(3 + LAG):
            optimizer.zero_grad()
            model(torch.ones(1, 3, 2, 2, device=DEVICE)).sum().backward()
            optimizer.step()
    assert lines == []


@table.case(layouts=EVERYWHERE, value=[math.nan, math.inf])
def test_the_rank_whose_loss_is_not_finite_is_named(value):
    trainer = Trainer()
    trainer.steps(1)
    with warnings_of_all() as lines:
        trainer.steps(1, value if hvd.rank() == 1 else 1)
        trainer.steps(LAG + 22)
    assert len(lines) == 1
    assert re.search(
        r"began on rank 1 on host localhost, in its gradient of net\d+\.\d\.bias", lines[0]
    )


@table.case(compression=[hvd.Compression.none, hvd.Compression.fp16])
def test_the_tensor_is_named_though_clipping_spreads_it_to_all(compression):
    if DEVICE == "cuda":
        pytest.skip("on a GPU only some gradients are read")
    trainer = Trainer(
        [4, 4, 4, 4] if compression is hvd.Compression.none else [3, 4, 5, 6],
        compression=compression,
    )

    def spoil(gradient):
        gradient = gradient.clone()
        gradient[1, 2] = math.nan if hvd.rank() == 2 else 0
        return gradient

    trainer.model[1].weight.register_hook(spoil)
    with warnings_of_all() as lines:
        trainer.steps(
            1, before_step=lambda: nn.utils.clip_grad_norm_(trainer.model.parameters(), 1)
        )
    assert len(lines) == 1 and re.search(r"rank 2 on .* of net\d+\.1\.weight, and have", lines[0])


@table.case(layouts=EVERYWHERE, fused=[False, True])
def test_a_step_that_the_scaler_skips_names_nobody(fused):
    if not torch.__version__ >= "2.4":
        pytest.skip("needs GradScaler and a fused SGD for the CPU")
    trainer, scaler = Trainer(), torch.amp.GradScaler(DEVICE)
    plain = torch.optim.SGD(trainer.model.parameters(), 0.01, fused=fused)
    optimizer = hvd.DistributedOptimizer(plain, trainer.model.named_parameters(f"fused{fused}"))
    with warnings_of_all() as lines:
        for step in range(25 + LAG):
            optimizer.zero_grad()
            overflow = math.inf if step % 3 == 2 and hvd.rank() == 1 else 1
            scaler.scale(trainer.model(trainer.batch).mean() * overflow).backward()
            optimizer.synchronize()
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
            scaler.update()
    assert lines == [] and scaler.get_scale() < 2**16


@table.case(ranks=[[1], [0, 1, 2]])
def test_a_weight_that_turns_nan_is_named(ranks):
    if DEVICE == "cuda":
        pytest.skip("on a GPU only the gradients are followed")
    trainer = Trainer()
    trainer.steps(1)
    trainer.model[1].bias.data[0] = math.nan if hvd.rank() in ranks else 0
    with warnings_of_all() as lines:
        trainer.steps(2 + LAG)
    [line] = lines
    one = r"on rank 1 on host localhost, in its replica of net\d+\.1\.bias"
    assert re.search(one if ranks == [1] else "is not finite, and no rank was seen", line)


@table.case
def test_a_mask_of_infinities_is_no_finding_and_hides_none():
    trainer = Trainer()
    mask = nn.Parameter(torch.full((2,), -math.inf, device=DEVICE))
    trainer.optimizer.add_param_group({"params": [mask]})
    with warnings_of_all() as lines:
        trainer.steps(3 + LAG)
        trainer.steps(1, math.nan if hvd.rank() == 2 else 1)
        trainer.steps(19 + LAG)
    assert len(lines) == 1 and "began on rank 2" in lines[0]


@table.case
def test_two_models_of_one_form_are_both_checked():
    first = Trainer()
    Trainer.count -= 1
    second = Trainer(seed=hvd.rank())
    with warnings_of_all() as lines:
        for _ in range(20):
            first.steps(1)
            second.steps(1)
    assert len(lines) == 1


@table.case(layouts=EVERYWHERE)
def test_a_commit_keeps_the_last_finite_state():
    trainer = Trainer()
    state = hvd.elastic.TorchState(trainer.model, trainer.optimizer, step=1)
    trainer.steps(1)
    state.commit()
    good = trainer.model[0].weight.clone()
    with warnings_of_all() as lines:
        for state.step in 2, 3:
            trainer.steps(1, math.nan if hvd.rank() == 1 else 1)
            state.commit()
    assert sum("so commit() keeps the last commit" in line for line in lines) == 1
    state.restore()
    assert state.step == 1 and torch.equal(trainer.model[0].weight, good)
    state.step = 4
    state.commit()
    state.restore()
    assert state.step == 4


@table.case(layouts=[GPUS])
def test_a_check_does_not_wait_for_the_gpu():
    trainer = Trainer()
    trainer.steps(2)
    torch.cuda.synchronize()
    with fake_nvidia.Driver(torch.cuda.current_device()).gate(
        torch.cuda.current_stream().cuda_stream
    ):
        trainer.steps(2)
    torch.cuda.synchronize()
    assert_same_on_all_ranks(trainer.model.parameters())


def with_a_corrupt_replica(culprit):
    hvd.init()
    first_rank, trainer = hvd.rank(), Trainer()
    trainer.optimizer.param_groups[0]["lr"] = 0
    state = hvd.elastic.TorchState(trainer.model, trainer.optimizer, step=0)

    @hvd.elastic.run
    def train(state):
        while state.step < 40:
            trainer.steps(1)
            state.step += 1
            if state.step == 5 and first_rank == culprit:
                trainer.model[2].bias.data[0] = 5
            state.commit()

    train(state)
    assert_same_on_all_ranks(trainer.model.parameters())
    return trainer.model[2].bias[0].item(), hvd.local_rank()


@pytest.mark.parametrize("culprit", [0, pytest.param(2, marks=pytest.mark.extended)])
def test_an_elastic_job_takes_the_majoritys_state(culprit):
    result = run(with_a_corrupt_replica, culprit, np=3, flags=["--min-np", 3])
    biases, local_ranks = zip(*result.values, strict=True)
    assert abs(biases[0]) < 2 and local_ranks == (0, 1, 2)
    assert result.stderr.count(f".2.bias: rank {culprit} against the other 2. All take") == 1


def with_a_replica_outside_the_state():
    hvd.init()
    trainer = Trainer(seed=hvd.rank() == 1)
    hvd.elastic.run(lambda state: [(trainer.steps(1), state.commit()) for _ in range(50)])(
        hvd.elastic.TorchState()
    )


@pytest.mark.extended
def test_what_a_sync_does_not_mend_is_tried_once():
    stderr = run(with_a_replica_outside_the_state, np=3, flags=["--min-np", 3]).stderr
    assert stderr.count("the job goes on") == 1


def with_adasum():
    hvd.init()
    Trainer(seed=hvd.rank(), op=hvd.Adasum).steps(3 + LAG)


@pytest.mark.parametrize("mode", ["warn", pytest.param("off", marks=pytest.mark.extended)])
def test_adasum_is_guarded_unless_guards_are_off(mode):
    stderr = run(with_adasum, flags=["--guards", mode]).stderr
    assert ("the replicas differ" in stderr) == (mode == "warn")
