"""Measures what guards and commits cost a training job. recovery.py runs it under hvdrun.

    guarded.py torch MODEL      the share of a step that is spent in the guards
    guarded.py tensorflow|jax   a compiled step with guards, over one without
    guarded.py commit MODEL     commit(), over a plain copy of the same tensors

Rank 0 prints one JSON line.
"""

import json
import re
import statistics
import sys
import time
from pathlib import Path

from horovod.common import basics
from horovod.common.guards import guard
from horovod.common.runtime import runtime

CYCLE = guard.PERIOD * guard.TURNS
WARMUP = 2 * guard.PERIOD  # The search for NaNs finds its pace.
BLOCKS = 9
WIDTH, LAYERS, BATCH = 512, 24, 128


def seconds_of(call, count=1):
    began = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - began


def in_torch(name):
    """The difference of two runs would drown in noise, so this times the guards' own code."""
    import torch
    import train

    import horovod.torch as hvd
    from horovod.torch.guard import Watch

    spent = []
    for method in Watch.before_update, Watch.after_update:
        setattr(
            Watch,
            method.__name__,
            lambda self, it=method: spent.append(seconds_of(lambda: it(self))),
        )
    model, shape = train.MODELS[name]()
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(train.sgd(model), model.named_parameters())
    batch = torch.randn(shape)
    seconds_of(lambda: train.step_ms(model, optimizer, batch), WARMUP)
    spent[:] = [-runtime.session.vitals()[2]]
    total = seconds_of(lambda: train.step_ms(model, optimizer, batch), CYCLE)
    return {"step": total / CYCLE, "added": (sum(spent) + runtime.session.vitals()[2]) / CYCLE}


def compare(make_step):
    """Blocks of steps with and without guards take turns. Each block has one check."""
    guard.guards.prepare()
    steps = []
    for guard.guards.are_on in True, False:
        steps.append(make_step())
        seconds_of(steps[-1], WARMUP)
    pairs = [[seconds_of(it, guard.PERIOD) / guard.PERIOD for it in steps] for _ in range(BLOCKS)]
    return {
        "step": statistics.median(plain for _, plain in pairs),
        "added": statistics.median(guarded - plain for guarded, plain in pairs),
    }


def in_tensorflow():
    import tensorflow as tf

    import horovod.tensorflow as hvd

    tf.config.threading.set_intra_op_parallelism_threads(1)
    weights = [tf.Variable(tf.eye(WIDTH)) for _ in range(LAYERS)]

    def step():
        with tf.GradientTape() as tape:
            values = tf.ones((BATCH, WIDTH))
            for weight in weights:
                values = tf.tanh(values @ weight)
            loss = tf.reduce_mean(values)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.assign_sub(1e-3 * gradient)

    return compare(lambda: tf.function(step))


def in_jax():
    import jax
    import jax.numpy as jnp
    import optax

    import horovod.jax as hvd

    optimizer = hvd.DistributedOptimizer(optax.sgd(1e-3))
    weights = [jnp.eye(WIDTH) for _ in range(LAYERS)]

    def loss(weights, values):
        for weight in weights:
            values = jnp.tanh(values @ weight)
        return values.mean()

    def make_step():
        @jax.jit
        def update(weights, batch):
            updates, _ = optimizer.update(
                jax.grad(loss)(weights, batch), optimizer.init(weights), weights
            )
            return optax.apply_updates(weights, updates)

        def step():
            weights[:] = jax.block_until_ready(update(weights, jnp.ones((BATCH, WIDTH))))

        return step

    return compare(make_step)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def commit(name):
    import torch
    import train

    import horovod.torch as hvd

    model, shape = train.MODELS[name]()
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(model.parameters()), model.named_parameters()
    )
    batch = torch.randn(shape)
    train.step_ms(model, optimizer, batch)
    moments = [it for state in optimizer.state.values() for it in state.values()]
    tensors = [*model.state_dict().values(), *moments]
    copies = [it.clone() for it in tensors]

    def copy_plainly():
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor)

    def after_a_step(call):
        train.step_ms(model, optimizer, batch)
        hvd.barrier()
        return seconds_of(lambda: (call(), hvd.barrier()))

    @hvd.elastic.run
    def measure(state):
        for _ in range(3):
            state.commit()
        peak = (resident("VmHWM") - before) / sum(it.nbytes for it in tensors)
        pairs = [(after_a_step(copy_plainly), after_a_step(state.commit)) for _ in range(25)]
        plain, committed = map(statistics.median, zip(*pairs, strict=True))
        return {"plain": plain, "commit": committed, "copies": peak}

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    return measure(hvd.elastic.TorchState(model, optimizer, step=0))


if __name__ == "__main__":
    basics.init()
    kinds = {"torch": in_torch, "tensorflow": in_tensorflow, "jax": in_jax, "commit": commit}
    result = kinds[sys.argv[1]](*sys.argv[2:])
    if basics.rank() == 0:
        print(json.dumps(result), flush=True)
