"""Times a data-parallel TensorFlow step through one library, beside the same step on its own.

    hvdrun -np 2 python train_tensorflow.py tape       # hvd.DistributedGradientTape
    hvdrun -np 2 python train_tensorflow.py keras      # hvd.DistributedOptimizer
    hvdrun -np 2 python train_tensorflow.py mirrored   # MultiWorkerMirroredStrategy

The models, the method and the output are those of train.py. Further arguments, such as deep:20,
choose models and how many steps of each are timed.
"""

import functools
import json
import os
import socket
import sys
import time

import keras
import tensorflow as tf
from keras import layers
from report import summarize_steps

import horovod.tensorflow as hvd

WARMUP = 3


def wide():
    return keras.Sequential([layers.Dense(2048, "relu") for _ in range(4)]), (32, 2048)


def deep():
    pairs = [(layers.Dense(128), layers.LayerNormalization()) for _ in range(100)]
    return keras.Sequential([layer for pair in pairs for layer in pair]), (64, 128)


def transformer():
    x = inputs = keras.Input([64, 512])
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(512)(layers.Dense(2048, "relu")(x)))
    return keras.Model(inputs, x), (2, 64, 512)


MODELS = {build.__name__: build for build in (wide, deep, transformer)}


def new_model(build):
    keras.utils.set_random_seed(0)
    model, shape = build()
    model.build(shape)
    return model, shape


def tape_step(model, wrap=lambda tape: tape):
    optimizer = keras.optimizers.SGD(1e-3)
    optimizer.build(model.trainable_variables)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(batch) - batch))
        optimizer.apply(wrap(tape).gradient(loss, model.trainable_variables))

    return step


def keras_step(model, wrap=lambda optimizer: optimizer):
    model.compile(wrap(keras.optimizers.SGD(1e-3)), "mse")
    return lambda batch: model.train_step((batch, batch))


def connect(library):
    """Returns a sum over the ranks, and functions from a builder to a local and a shared step."""
    if library in ("tape", "keras"):
        make, wrap = {
            "tape": (tape_step, hvd.DistributedGradientTape),
            "keras": (keras_step, hvd.DistributedOptimizer),
        }[library]

        def distribute(build):
            model, _ = new_model(build)
            return model, make(model, wrap)

        return lambda x: hvd.allreduce(x, op=hvd.Sum), make, distribute
    if library != "mirrored":
        sys.exit(f"unknown library {library!r}: use tape, keras or mirrored")
    with socket.create_server(("localhost", 0)) as probe:
        cluster = {"worker": hvd.allgather_object(f"localhost:{probe.getsockname()[1]}")}
    task = {"type": "worker", "index": hvd.rank()}
    hvd.shutdown()
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def mirror(build):
        with strategy.scope():
            model, _ = new_model(build)
            step = tape_step(model)
        return model, lambda batch: strategy.run(step, [batch])

    return lambda x: strategy.reduce("SUM", x, axis=None), tape_step, mirror


def step_ms(*calls):
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) * 1e3


def main():
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    allreduce, make_local, distribute = connect(sys.argv[1])
    barrier = tf.function(lambda: allreduce(tf.zeros(1)))
    result = {"library": sys.argv[1], "ranks": size}

    for choice in sys.argv[2:] or ["wide:40", "deep:100", "transformer:40"]:
        build, steps = MODELS[choice.partition(":")[0]], int(choice.partition(":")[2])
        alone, shape = new_model(build)
        model, shared = distribute(build)
        batch = tf.random.stateless_normal(shape, [rank, 0])
        local, together = (
            tf.function(step, autograph=False).get_concrete_function(batch)
            for step in (make_local(alone), shared)
        )
        local, together = functools.partial(local, batch), functools.partial(together, batch)
        pairs = [(step_ms(local, barrier), step_ms(together)) for _ in range(WARMUP + steps)]

        checksum = sum(float((x.numpy().astype("float64") ** 2).sum()) for x in model.weights)
        checksums = allreduce(tf.one_hot(rank, size, dtype=tf.float64) * checksum).numpy()
        if not (checksums == checksums[0]).all():
            sys.exit(f"{build.__name__}: the ranks' weights differ")
        result[build.__name__] = summarize_steps(pairs[WARMUP:])
    if rank == 0:
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
