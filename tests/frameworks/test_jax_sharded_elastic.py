"""A sharded Optax state through lost ranks, new ranks and a state folder.

Each step has the same batch at any size, so a job must end as one plain process does.
"""

import os
import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import run, start

ENV = {"JAX_PLATFORMS": "cpu", "HVD_TIME_SCALE": 0.2}
SLOW = pytest.mark.extended
SHAPES = {"bias": (1, 3, 3, 2), "gain": (), "kernel": (7, 5)}
BATCH = 12


def make_optimizer():
    """The kernel goes to one rank, and has state of other shapes. The bias is cut."""
    import optax

    parts = {"rows": optax.adam(0.1), "whole": optax.adafactor(0.1, min_dim_size_to_factor=2)}
    labels = {"bias": "rows", "gain": "rows", "kernel": "whole"}
    return optax.chain(optax.clip_by_global_norm(1.0), optax.multi_transform(parts, labels))


def first_params():
    import jax

    return jax.device_put({name: np.ones(shape, np.float32) for name, shape in SHAPES.items()})


def targets_of(step, rank=0, size=1):
    generator = np.random.default_rng(step)
    batches = {name: generator.normal(size=(BATCH, *shape)) for name, shape in SHAPES.items()}
    return {name: it[rank::size].mean(0).astype(np.float32) for name, it in batches.items()}


def stepper(optimizer):
    import jax
    import optax

    def step(params, inner, targets):
        gradients = jax.tree.map(jax.lax.sub, params, targets)
        updates, inner = optimizer.update(gradients, inner, params)
        return optax.apply_updates(params, updates), inner

    return jax.jit(step, donate_argnums=(0, 1))


def train(steps, sharded=True, deaths=(), waits=(), starts_plain=False):
    """A host in `deaths` dies in that step. At a step in `waits`, the job waits for that size.

    Returns the steps that this process took, with their sizes.
    """
    import jax

    import horovod.jax as hvd

    hvd.init()
    inner, params, taken = make_optimizer(), first_params(), []
    optimizer = hvd.DistributedOptimizer(inner, sharded=sharded)
    step = stepper(optimizer)

    @hvd.elastic.run
    def loop(state):
        while state.step < steps:
            if (os.environ["HOROVOD_HOSTNAME"], state.step) in deaths:
                os.kill(os.getpid(), signal.SIGKILL)
            while dict(waits).get(state.step, hvd.size()) != hvd.size():
                print(f"waiting at step {state.step}", flush=True)
                time.sleep(0.05)
                state.check_host_updates()
            targets = targets_of(state.step, hvd.rank(), hvd.size())
            state.params, state.inner = jax.block_until_ready(
                step(state.params, state.inner, targets)
            )
            taken.append((state.step, hvd.size()))
            state.step += 1
            if state.step % 2 == 0:
                state.commit()
        return state.params, optimizer.full_state(state.inner)

    first = (inner if starts_plain else optimizer).init(params)
    result = loop(hvd.elastic.JaxState(params=params, inner=first, step=0))
    if hvd.rank() == 0:
        plain_step, expected = stepper(inner), (first_params(), inner.init(first_params()))
        for number in range(steps):
            expected = plain_step(*expected, targets_of(number))
        jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-4, atol=1e-6), result, expected)
    return taken


def history(*stretches):
    return [(step, size) for steps, size in stretches for step in steps]


@pytest.mark.parametrize(
    ("hosts", "lost", "sizes"),
    [
        ("localhost:1,127.0.0.1:2", "localhost", (3, 2)),
        pytest.param("localhost:1,127.0.0.1:2", "127.0.0.1", (3, 1), marks=SLOW),
        pytest.param("localhost:2,127.0.0.1:1,127.0.0.2:1", "127.0.0.1", (4, 3), marks=SLOW),
    ],
)
def test_the_survivors_take_over_the_shares_of_a_lost_host(hosts, lost, sizes):
    result = run(train, 6, True, [(lost, 3)], hosts=hosts, flags=["--min-np", 1], env=ENV)
    assert len(result.values) == sizes[1]
    for taken in result.values:
        # A survivor may hear of the death before it has finished the step before.
        assert taken[:2] + taken[-4:] == history((range(2), sizes[0]), (range(2, 6), sizes[1]))


@pytest.mark.parametrize("starts_plain", [False, pytest.param(True, marks=SLOW)])
def test_the_job_grows_and_its_first_host_leaves(starts_plain, tmp_path):
    def list_hosts(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(tmp_path / "hosts")

    list_hosts("localhost:1")
    flags = ["--host-discovery-script", f"cat {tmp_path}/hosts", "--min-np", 1, "--max-np", 2]
    arguments = 7, True, (), [(3, 2), (5, 1)], starts_plain
    with start(train, *arguments, np=1, flags=flags, env=ENV) as job:
        job.wait_for_output("waiting at step 3")
        list_hosts("localhost:1,127.0.0.1:1")
        job.wait_for_output("waiting at step 5")
        list_hosts("127.0.0.1:1")
        assert job.wait().values == [history((range(3, 5), 2), (range(5, 7), 1))]


@pytest.mark.parametrize(
    "runs",
    [
        pytest.param([(2, True), (3, True)], id="2-3"),
        pytest.param([(3, True), (2, False), (2, True), (1, True)], id="mixed", marks=SLOW),
    ],
)
def test_a_state_folder_resumes_at_any_size_sharded_or_not(runs, tmp_path):
    flags = ["--state-dir", tmp_path / "state", "--state-interval", 0]
    for number, (size, sharded) in enumerate(runs):
        steps = range(4 * number, 4 * number + 4)
        result = run(train, steps.stop, sharded, np=size, flags=flags, env=ENV)
        assert result.values == [history((steps, size))] * size
        assert "warning" not in result.stderr


@SLOW
def test_the_loss_of_a_share_and_its_copy_is_an_error():
    deaths = [("127.0.0.1", 3), ("127.0.0.2", 3)]
    options = {"hosts": "localhost:1,127.0.0.1:1,127.0.0.2:1", "flags": ["--min-np", 1]}
    result = run(train, 6, True, deaths, env=ENV, check=False, **options)
    assert result.returncode != 0 and "no rank has number 1" in result.stderr
