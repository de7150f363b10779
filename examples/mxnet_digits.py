"""Trains a network on scikit-learn's handwritten digits, with Gluon.

hvdrun -np 2 python examples/mxnet_digits.py
"""

import mxnet as mx
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import horovod.mxnet as hvd

STEPS, BATCH = 500, 32

# 1. Join the job.
hvd.init()
mx.random.seed(hvd.rank())

# 2. Give each rank its own part of the data.
pixels, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(pixels / 16, labels, random_state=0)
x, y = x[hvd.rank() :: hvd.size()], y[hvd.rank() :: hvd.size()]

net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Dense(128, activation="relu"), mx.gluon.nn.Dense(10))
net.initialize(mx.init.Xavier())
net.hybridize()
loss_of = mx.gluon.loss.SoftmaxCrossEntropyLoss()

# 3. Start all ranks from the same weights.
hvd.broadcast_parameters(net.collect_params(), root_rank=0)

# 4. Scale the learning rate with the total batch, and use the distributed trainer.
settings = {"learning_rate": 0.05 * hvd.size(), "momentum": 0.9}
trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", settings)

for batch in np.random.default_rng(hvd.rank()).integers(len(x), size=(STEPS, BATCH)):
    with mx.autograd.record():
        loss = loss_of(net(mx.nd.array(x[batch])), mx.nd.array(y[batch]))
    loss.backward()
    trainer.step(BATCH)
if hvd.rank() == 0:
    predictions = net(mx.nd.array(test_x)).asnumpy().argmax(1)
    print(f"held-out accuracy: {(predictions == test_y).mean():.1%}")
