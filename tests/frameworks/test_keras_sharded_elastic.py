"""A sharded Keras optimizer through failures, resizes and state folders.

A step's six samples are split over the ranks, so its result is the same at every size.
"""

import os
import signal
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import run

pytestmark = pytest.mark.skipif(
    not metadata.version("keras").startswith("3."), reason="TensorFlow has Keras 2 before 2.16"
)
SLOW = pytest.mark.extended
THREE_HOSTS = "localhost:1,127.0.0.1:1,127.0.0.2:1"
STEPS = 8


def net(optimizer, seed=0):
    import keras

    layers = [keras.layers.Dense(5, "tanh"), keras.layers.Dense(1)]
    model, random = keras.Sequential([keras.Input([3]), *layers]), np.random.default_rng(seed)
    model.set_weights([random.normal(size=it.shape) for it in model.get_weights()])
    model.compile(optimizer, "mse")
    return model


def fit(model, steps, rank=0, size=1, **options):
    samples = np.random.default_rng(1).normal(size=(STEPS, 6, 4))[steps, rank::size].reshape(-1, 4)
    model.fit(samples[:, :3], samples[:, 3:], 6 // size, verbose=0, shuffle=False, **options)


def train(name, last=STEPS, sharded=True, before_step=lambda step: None):
    """Checks the result. Returns the step and the size with which each attempt began."""
    import keras

    import horovod.keras as hvd

    def optimizer():
        return getattr(keras.optimizers, name)(0.05, weight_decay=0.1, global_clipnorm=1.0)

    hvd.init()
    model = net(hvd.DistributedOptimizer(optimizer(), sharded=sharded), seed=hvd.rank())
    state, starts = hvd.elastic.KerasState(model, step=0), []

    class Script(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            before_step(state.step)
            state.step += 1

    @hvd.elastic.run
    def attempt(state):
        starts.append((state.step, hvd.size()))
        callbacks = [hvd.elastic.CommitStateCallback(state, batches_per_commit=2), Script()]
        fit(model, slice(state.step, last), hvd.rank(), hvd.size(), callbacks=callbacks)

    attempt(state)
    fit(expected := net(optimizer()), slice(last))
    with hvd.gathered_state(model.optimizer) as slots:
        pairs = zip(
            model.get_weights() + slots,
            expected.get_weights() + [it.numpy() for it in expected.optimizer.variables],
            strict=True,
        )
    for ours, theirs in pairs:
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    return starts


def losing(name, deaths):
    def die(step):
        if deaths.get(step) == os.environ["HOROVOD_HOSTNAME"]:
            os.kill(os.getpid(), signal.SIGKILL)

    return train(name, before_step=die)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("torch", "Adam"),
        pytest.param("torch", "Adafactor", marks=SLOW),
        pytest.param("tensorflow", "Nadam", marks=SLOW),
        pytest.param("jax", "Lamb", marks=SLOW),
    ],
)
def test_the_survivors_deal_out_the_lost_shares(backend, name):
    options = {"flags": ["--min-np", 1], "env": {"KERAS_BACKEND": backend}, "timeout": 300}
    result = run(losing, name, {3: "localhost", 7: "127.0.0.2"}, hosts=THREE_HOSTS, **options)
    assert result.values == [[(0, 3), (2, 2), (6, 1)]]


def resizing(name, listing):
    import horovod.keras as hvd
    from harness import wait_until
    from horovod.common.runtime import runtime

    def change_hosts(step):
        if hosts := {1: "localhost:1,127.0.0.1:2", 5: "localhost:1"}.get(step):
            if hvd.rank() == 0:
                Path(f"{listing}.draft").write_text(hosts.replace(",", "\n"))
                Path(f"{listing}.draft").replace(listing)
            wait_until(runtime.session.host_updates, "the launcher's news", 120)

    return train(name, before_step=change_hosts)


@SLOW
@pytest.mark.parametrize(
    ("backend", "name"), [("torch", "Lamb"), ("tensorflow", "Adam"), ("jax", "AdamW")]
)
def test_newcomers_get_shares_and_two_leavers_hand_theirs_over(backend, name, tmp_path):
    (listing := tmp_path / "hosts").write_text("localhost:1")
    flags = ["--host-discovery-script", f"cat {listing}", "--min-np", 1, "--max-np", 3]
    options = {"np": 1, "flags": flags, "env": {"KERAS_BACKEND": backend}, "timeout": 300}
    assert run(resizing, name, listing, **options).values == [[(0, 1), (2, 3), (6, 1)]]


@SLOW
@pytest.mark.parametrize(
    ("backend", "name", "jobs"),
    [
        ("torch", "Adam", [(2, True), (1, False)]),
        ("torch", "Adafactor", [(1, False), (3, True), (2, True)]),
        ("tensorflow", "Adam", [(2, True), (3, True)]),
        ("jax", "Lamb", [(3, True), (2, True)]),
    ],
)
def test_a_state_folder_holds_the_plain_optimizer(backend, name, jobs, tmp_path):
    flags = ["--state-dir", tmp_path / "state", "--state-interval", 0]
    for number, (size, sharded) in enumerate(jobs):
        first, last = (STEPS * it // len(jobs) for it in (number, number + 1))
        options = {"np": size, "flags": flags, "env": {"KERAS_BACKEND": backend}, "timeout": 300}
        result = run(train, name, last, sharded, **options)
        assert result.values == [[(first, size)]] * size
        assert "warning" not in result.stderr


def with_a_stale_graph():
    import keras
    import tensorflow as tf

    import horovod.keras as hvd

    hvd.init()
    model = net(hvd.DistributedOptimizer(keras.optimizers.Adam(), sharded=True))

    @tf.function
    def step():
        model.optimizer.apply([*map(tf.ones_like, model.weights)], model.weights)

    @hvd.elastic.run
    def attempt(state):
        step()
        if os.environ["HOROVOD_HOSTNAME"] == "localhost":
            os.kill(os.getpid(), signal.SIGKILL)
        step()

    attempt(hvd.elastic.KerasState(model))


@SLOW
def test_a_tf_function_from_before_a_resize_is_refused():
    options = {"flags": ["--min-np", 1], "env": {"KERAS_BACKEND": "tensorflow"}, "timeout": 300}
    result = run(with_a_stale_graph, hosts="localhost:1,127.0.0.1:1", check=False, **options)
    assert "made for other ranks" in result.stderr
