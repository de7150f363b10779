"""Wrote the files of this folder with hvd at commit c486943. Later versions must open them."""

import keras
import numpy as np
import tensorflow as tf

import horovod.tensorflow as hvd

hvd.init()
inner = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum, name="inner"))


def sums(x, y):
    return hvd.allreduce(2 * x, op=hvd.Sum), hvd.allreduce(3 * y, op=hvd.Sum), inner(x), inner(y)


module = tf.Module()
module.sums = tf.function(sums, [tf.TensorSpec([])] * 2)
tf.saved_model.save(module, "sums")

layers = [hvd.SyncBatchNormalization(momentum=0.0), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input([1]), *layers])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.25)), "mse")
model.fit(np.array([[1.0], [5.0]]), np.array([[0.0], [1.0]]), epochs=2, verbose=0)
model.save("normalizing.keras")
