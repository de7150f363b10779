"""Trains a convolutional network on scikit-learn's handwritten digits, on any Keras back end.

KERAS_BACKEND=jax hvdrun -np 2 python examples/keras_digits.py
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import horovod.keras as hvd

# 1. Join the job.
hvd.init()
keras.utils.set_random_seed(hvd.rank())

# 2. Give each rank an equal part of the data.
digits = load_digits()
x, test_x, y, test_y = train_test_split(
    digits.images[..., None] / 16, digits.target, random_state=0
)
own = slice(hvd.rank(), len(x) - len(x) % hvd.size(), hvd.size())

model = keras.Sequential(
    [
        keras.Input([8, 8, 1]),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
)

# 3. Scale the learning rate with the total batch, and wrap the optimizer.
rate = 0.05 * hvd.size()
optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(rate, momentum=0.9))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

# 4. Start from the same weights, report the whole job's metrics, and warm up.
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
    hvd.callbacks.MetricAverageCallback(),
    hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=2),
]
model.fit(x[own], y[own], epochs=12, callbacks=callbacks, verbose=2 if hvd.rank() == 0 else 0)
if hvd.rank() == 0:
    print(f"held-out accuracy: {model.evaluate(test_x, test_y, verbose=0)[1]:.1%}")
