"""State folders and guards in TensorFlow, Keras, JAX and MXNet.

Each framework gives a function that takes one step of gradient descent with momentum, and a state.
The gradient of `near` is the mean of the ranks' inputs, and that of `far` is 1.
"""

import os
import re

import numpy as np
import pytest
from adapters import MXNET_PATH

from harness import run, run_command


def with_a_tape(start):
    import tensorflow as tf

    import horovod.tensorflow as hvd

    near, far = tf.Variable([start], name="near"), tf.Variable([0.0, 0.0], name="far")
    speed = tf.Variable([0.0], name="speed")

    @tf.function
    def step(value):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(near * value) + tf.reduce_sum(tf.gather(far, [0, 1]))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, [near, far])
        near.assign_sub(speed.assign(0.5 * speed + gradients[0]))
        far.scatter_sub(gradients[1])

    state = hvd.elastic.TensorFlowState([near, far, speed], step=0)
    return hvd, state, lambda value: step(tf.constant(value)), lambda: near.numpy().item()


def with_keras(start, compiles_late=False):
    from horovod._keras.versions import default_keras

    keras = default_keras()
    import horovod.keras as hvd

    layer = keras.layers.Dense(
        1, kernel_initializer=keras.initializers.Constant(start), name="near"
    )
    model = keras.Sequential([keras.Input([1]), layer])

    def compile():
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=0.5))
        model.compile(optimizer, lambda target, output: output)

    def step(value):
        if not getattr(model, "optimizer", None):
            compile()
            state.finish_sync()
        model.train_on_batch(np.full((1, 1), value, np.float32), np.ones((1, 1), np.float32))

    if not compiles_late:
        compile()
    state = hvd.elastic.KerasState(model, step=0)
    return hvd, state, step, lambda: model.get_weights()[0].item()


def with_keras_compiled_late(start):
    return with_keras(start, compiles_late=True)


def with_optax(start):
    import jax
    import optax

    import horovod.jax as hvd

    optimizer = hvd.DistributedOptimizer(optax.sgd(1.0, momentum=0.5))
    params = {"near": jax.numpy.full(1, start), "far": jax.numpy.zeros(2, "bfloat16")}
    state = hvd.elastic.JaxState(
        params=params, inner=optimizer.init(params), key=jax.random.key(0), step=0
    )

    @jax.jit
    def update(params, inner, value):
        gradients = jax.grad(lambda it: (it["near"] * value).sum() + it["far"].sum())(params)
        updates, inner = optimizer.update(gradients, inner, params)
        return optax.apply_updates(params, updates), inner

    def step(value):
        state.params, state.inner = update(state.params, state.inner, value)
        state.key = jax.random.split(state.key)[0]

    return hvd, state, step, lambda: state.params["near"].item()


def with_gluon(start):
    import mxnet as mx

    import horovod.mxnet as hvd

    near = mx.gluon.Parameter("near", shape=(1,), init=mx.init.Constant(start))
    near.initialize()
    trainer = hvd.DistributedTrainer([near], "sgd", {"learning_rate": 1.0})

    def step(value):
        with mx.autograd.record():
            loss = near.data() * value
        loss.backward()
        trainer.step(1)

    return hvd, None, step, lambda: near.data().asscalar()


def make(name, start=0.0):
    from horovod.common import basics

    basics.init()
    return globals()[name](start)


def train_to(name, last):
    hvd, state, step, near = make(name)

    @hvd.elastic.run
    def train(state):
        first = state.step
        while state.step < last:
            step(state.step + hvd.rank() - (hvd.size() - 1) / 2)
            state.step += 1
            state.commit()
        return first, near()

    return train(state)


def case(name, *marks, **env):
    return pytest.param(name, env, marks=marks, id="-".join([name, *map(str, env.values())][:2]))


SLOW = pytest.mark.extended
WITH_STATES = [
    case("with_a_tape"),
    case("with_optax"),
    case("with_keras", KERAS_BACKEND="tensorflow"),
    case("with_keras", SLOW, KERAS_BACKEND="jax"),
    case("with_keras", SLOW, KERAS_BACKEND="torch"),
    case("with_keras", SLOW, TF_USE_LEGACY_KERAS=1),
]


@pytest.mark.parametrize(("name", "env"), [*WITH_STATES, case("with_keras_compiled_late", SLOW)])
def test_a_job_resumes_at_another_size(name, env, tmp_path):
    options = {"flags": ["--state-dir", tmp_path / "state", "--state-interval", 0], "env": env}
    run(train_to, name, 3, np=2, **options)
    near = speed = 0
    for gradient in range(6):
        speed = 0.5 * speed + gradient
        near -= speed
    assert run(train_to, name, 6, np=1, **options).values == [(3, pytest.approx(near))]
    run_command(["hvdctl", "export-state", tmp_path / "state", tmp_path / "all.safetensors"])
    assert np.float32(near).tobytes() in (tmp_path / "all.safetensors").read_bytes()


def go_wrong(name):
    rank = int(os.environ["HOROVOD_RANK"])
    hvd, state, step, near = make(name, start=float(rank))
    for _ in range(5):
        step(1.0)
    good = near()
    if state:
        state.commit()
    for value in float("nan") if rank else 1.0, 1.0:
        step(value)
        if state:
            state.commit()
    assert np.isnan(near())
    if state:
        state.restore()
        assert near() == good


@pytest.mark.parametrize(
    ("name", "env"), [*WITH_STATES, case("with_gluon", pytest.mark.mxnet, PYTHONPATH=MXNET_PATH)]
)
def test_guards_name_a_replica_and_a_nan(name, env):
    warnings = re.findall(r"hvd: warning: (.*)", run(go_wrong, name, env=env).stderr)
    [difference] = [it for it in warnings if "replicas differ" in it]
    assert re.search(r"differ in \S*near\S*: ranks 0, 1 have 2 versions", difference)
    [origin] = [it for it in warnings if "began" in it]
    assert re.search(r"on rank 1 on host localhost, in its gradient of \S*near", origin)


def with_two_updates_in_one_graph():
    import tensorflow as tf

    import horovod.tensorflow as hvd

    hvd.init()
    shared, own = tf.Variable(tf.zeros(1 << 16)), tf.Variable(0.0)

    @tf.function
    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(shared) + own
        tape = hvd.DistributedGradientTape(tape)
        for gradients in tape.gradient(loss, [shared]), tape.gradient(loss, [shared, own]):
            shared.assign_sub(gradients[0])

    for _ in range(1500):
        step()


def with_a_loss_scale():
    import keras

    keras.mixed_precision.set_global_policy("mixed_float16")
    model = make("with_keras")[1].model
    model.fit(np.ones((8, 1)), np.ones((8, 1)), batch_size=1, verbose=0)


def with_leaves_that_are_not_reduced():
    import jax
    import optax

    import horovod.jax as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(optax.sgd(1.0, momentum=0.5))
    gradients = {"weight": jax.numpy.ones(1), "activation": None, "mean": None}
    params = gradients | {"activation": jax.nn.relu, "mean": jax.numpy.full(1, hvd.rank() + 0.0)}
    state = optimizer.init(gradients)
    for given in [params, None] * 5:
        _, state = optimizer.update(gradients, state, given)


@SLOW
@pytest.mark.parametrize(
    "program", [with_two_updates_in_one_graph, with_a_loss_scale, with_leaves_that_are_not_reduced]
)
def test_sound_programs_get_no_warning(program):
    assert "hvd: warning" not in run(program, env={"KERAS_BACKEND": "jax"}).stderr
