"""Elastic jobs with a sharded optimizer. Each ends like one process that was never disturbed."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from test_torch_recovery import GPU, STEPS, Net, alone, grow_and_step
from torch_support import DEVICE, UNEVEN, start

import horovod.torch as hvd
from harness import run, run_command
from horovod.common import state as states
from horovod.common.shares import bundles

pytestmark = pytest.mark.gpu
SLOW = pytest.mark.extended
ON_CPUS_AND_GPUS = pytest.mark.parametrize("environment", [dict, GPU], ids=["cpu", "fake-gpu"])


class ByParameter(torch.optim.Adam):
    pass


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train_to(last, disturb=None, *arguments, make=torch.optim.Adam, sharded=True):
    """Calls `disturb` before each step. Returns the sizes that the steps had, and the outcome."""
    start()
    model = Net().to(DEVICE)
    optimizer = hvd.DistributedOptimizer(make(model.parameters(), 0.01), sharded=sharded)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=None, step=0, sizes=[])

    @hvd.elastic.run
    def train(state):
        while state.step < last:
            if disturb:
                disturb(state, *arguments)
            grow_and_step(state, hvd.rank(), hvd.size())
            state.sizes.append(hvd.size())
            if state.step % 2 == 0:
                state.commit()
        return optimizer.full_state_dict() if sharded else optimizer.state_dict()

    full = train(state)
    moments = {key: {k: v.cpu() for k, v in it.items()} for key, it in full["state"].items()}
    return state.sizes, model.cpu().state_dict(), moments


def assert_undisturbed(result, sizes):
    expected = alone(STEPS)
    assert len(result.values) == sizes[-1]
    for seen, weights, state in result.values:
        assert seen == sizes
        torch.testing.assert_close(weights, expected.model.state_dict())
        moments = expected.optimizer.state_dict()["state"]
        torch.testing.assert_close(state, moments)


def kill_workers(state, workers):
    if state.step == 5 and os.environ["HVD_WORKER_ID"] in workers:
        die()


def lose_workers(workers, make=torch.optim.Adam):
    return train_to(STEPS, kill_workers, workers, make=make)


@pytest.mark.parametrize(
    ("hosts", "workers", "left", "make"),
    [
        pytest.param("localhost:3", ["0"], 2, torch.optim.Adam, marks=SLOW),
        (UNEVEN, ["0", "1"], 1, torch.optim.Adam),
        pytest.param(UNEVEN, ["2"], 2, ByParameter, marks=SLOW),
    ],
    ids=["a-rank", "a-host-of-two", "by-parameter"],
)
@ON_CPUS_AND_GPUS
def test_any_one_loss_is_survived(hosts, workers, left, make, environment):
    options = {"hosts": hosts, "flags": ["--min-np", 1], "env": environment()}
    assert_undisturbed(run(lose_workers, workers, make, **options), [3] * 4 + [left] * 4)


@SLOW
def test_the_loss_of_both_copies_is_an_error():
    result = run(lose_workers, ["1", "2"], np=3, flags=["--min-np", 1], check=False)
    assert not result.values and "no rank has number 1." in result.stderr


def break_a_commit(state, moment):
    """In the commit after step 6, worker 2 dies, and the other two come to different ends."""
    worker, real = os.environ["HVD_WORKER_ID"], states.count_ranks
    if state.step != 5 or hvd.size() != 3:
        return

    def count_ranks(*arguments):
        states.count_ranks, counts = real, real(*arguments)
        if worker == "2":
            time.sleep(0.5)
            die()
        if worker == {"rank 0 is behind": "0", "rank 0 is ahead": "1"}[moment]:
            hvd.barrier()  # It fails, so this rank has not saved.
        return counts

    if moment != "while copying":
        states.count_ranks = count_ranks
    elif worker == "2":
        bundles.exchange = lambda *_: die()


def lose_a_worker_in_a_commit(moment):
    return train_to(STEPS, break_a_commit, moment)


@pytest.mark.parametrize(
    ("moment", "kept"),
    [
        pytest.param("while copying", 4, marks=SLOW),
        pytest.param("rank 0 is behind", 4, marks=SLOW),
        ("rank 0 is ahead", 6),
    ],
)
def test_a_loss_inside_a_commit(moment, kept):
    result = run(lose_a_worker_in_a_commit, moment, np=3, flags=["--min-np", 1])
    assert_undisturbed(result, [3] * kept + [2] * (STEPS - kept))


def change_hosts(state, file, hosts):
    """Between two commits, so that the state has to be handed over."""
    if state.step == 3 and state.sizes[-1] == hvd.size():
        if hvd.rank() == 0:
            Path(f"{file}.new").write_text(hosts)
            os.replace(f"{file}.new", file)
        while True:
            state.check_host_updates()
            time.sleep(0.05)


def resize(file, hosts):
    return train_to(STEPS, change_hosts, file, hosts)


@pytest.mark.parametrize(("before", "after"), [(3, 1), pytest.param(2, 3, marks=SLOW)])
def test_the_shares_are_dealt_again_after_a_resize(tmp_path, before, after):
    def hosts(count):
        return "".join(f"127.0.0.{number + 1}:1\n" for number in range(count))

    file = tmp_path / "hosts"
    file.write_text(hosts(before))
    flags = ["--min-np", 1, "--max-np", 3, "--host-discovery-script", f"cat {file}"]
    result = run(resize, file, hosts(after), np=before, flags=flags)
    assert_undisturbed(result, [before] * 3 + [after] * 5)


def train_in_a_folder(last, sharded):
    return train_to(last, sharded=sharded)


@ON_CPUS_AND_GPUS
def test_a_state_folder_holds_the_plain_state(tmp_path, environment):
    options = {"flags": ["--state-dir", tmp_path / "state"], "env": environment()}
    for last, size, sharded in [(2, 1, False), (4, 3, True), (6, 2, True)]:
        run(train_in_a_folder, last, sharded, np=size, **options)
    run_command(["hvdctl", "export-state", tmp_path / "state", tmp_path / "last.pt"])
    exported = torch.load(tmp_path / "last.pt", weights_only=True)["optimizer"]
    torch.testing.assert_close(exported["state"], alone(6).optimizer.state_dict()["state"])
    result = run(train_in_a_folder, STEPS, False, np=1, **options)
    assert_undisturbed(result, [1, 1, 3, 3, 2, 2, 1, 1])


def restore_twice():
    start()
    model = Net().to(DEVICE, torch.bfloat16)
    plain = torch.optim.Adam(model.parameters(), 1e-4)
    optimizer = hvd.DistributedOptimizer(plain, sharded=True, master_weights=True)
    state, outcomes = hvd.elastic.TorchState(model, optimizer), []

    def step():
        optimizer.zero_grad()
        model(torch.full([1, 3, 2, 2], hvd.rank(), dtype=torch.bfloat16)).backward()
        optimizer.step()

    step()
    state.commit()
    for _ in range(3):
        step()
        outcomes.append(optimizer.full_state_dict()["state"])
        state.restore()
    return outcomes


def test_restore_brings_back_the_master_weights():
    first, *others = run(restore_twice).values[0]
    assert first[0]["step"] == 2 and first[0]["master_weight"].dtype is torch.float32
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)
