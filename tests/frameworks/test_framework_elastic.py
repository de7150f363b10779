"""Compiled steps survive the death of a worker, and go on with the new number of ranks."""

import os
import signal

import numpy as np
import pytest

from harness import run

STEPS = 8


def die_once(step):
    if step == 5 and os.environ["HOROVOD_HOSTNAME"] == "localhost":
        os.kill(os.getpid(), signal.SIGKILL)


def with_a_tape():
    import tensorflow as tf

    import horovod.tensorflow as hvd

    hvd.init()
    weight = tf.Variable(0.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = weight * 1
        weight.assign_sub(hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, weight))
        return hvd.size_op()

    @hvd.elastic.run
    def train(state):
        while state.step < STEPS:
            die_once(state.step)
            assert step() == hvd.size()
            state.step += 1
            if state.step % 2 == 0:
                state.commit()

    train(hvd.elastic.TensorFlowState([weight], step=0))
    return float(weight)


def with_keras_on_jax():
    import keras

    import horovod.keras as hvd

    hvd.init()
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), layer])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    model.compile(optimizer, lambda target, output: output)

    @hvd.elastic.run
    def train(state):
        callbacks = [
            hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
            hvd.elastic.UpdateBatchStateCallback(state),
            keras.callbacks.LambdaCallback(
                on_train_batch_begin=lambda *_, **__: die_once(state.batch)
            ),
        ]
        model.fit(np.ones((STEPS, 1)), np.ones((STEPS, 1)), 1, verbose=0, callbacks=callbacks)

    train(hvd.elastic.KerasState(model, batch=0))
    return model.get_weights()[0].item()


@pytest.mark.parametrize(
    "program", [with_a_tape, pytest.param(with_keras_on_jax, marks=pytest.mark.extended)]
)
def test_the_survivor_goes_on_from_the_last_commit(program):
    options = {"flags": ["--min-np", 1], "env": {"KERAS_BACKEND": "jax"}, "timeout": 300}
    result = run(program, hosts="localhost:1,127.0.0.1:1", **options)
    assert result.values == [-(4 * 2 + 4 * 1)]


def giving_up():
    from horovod.common import basics, elastic, elastic_variables
    from horovod.common.exceptions import HorovodInternalError
    from horovod.common.objects import allgather_object, broadcast_object

    basics.init()

    @elastic_variables.run
    def train(state):
        try:
            allgather_object(0)  # So that no rank is still in sync() when the other dies.
            die_once(5)
            allgather_object(0)
        except HorovodInternalError:
            raise LookupError("the program's own") from None

    try:
        train(elastic.ObjectState(broadcast_object, basics.rank))
    except LookupError as error:
        print(error, flush=True)


def test_an_error_that_the_program_raises_in_answer_is_passed_on():
    result = run(giving_up, hosts="localhost:1,127.0.0.1:1", flags=["--min-np", 1], check=False)
    assert "the program's own" in result.stdout
