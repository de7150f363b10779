"""What is particular to horovod.mxnet. test_adapters.py has the plain collectives."""

import pickle

import numpy as np
import pytest
from adapters import MXNET_PATH

from harness import CaseTable

pytestmark = pytest.mark.mxnet


def setup():
    global mx, hvd, rank
    import mxnet as mx

    import horovod.mxnet as hvd

    hvd.init()
    rank = hvd.rank()


table = CaseTable(setup=setup, env={"PYTHONPATH": MXNET_PATH})


def listed(tensor):
    return tensor.asnumpy().tolist()


@table.case
def test_in_place_forms_wait_for_the_engine():
    x = mx.nd.ones((300, 300))
    for _ in range(5):
        x[:] = mx.nd.dot(x, x) / 300
    reader = x * 1
    assert hvd.allreduce_(x, op=hvd.Sum) is x
    assert (x.min(), reader.max()) == (2, 1)

    rows = mx.nd.full((3, 2), rank, dtype="int32")
    hvd.broadcast_(rows[1], 1)
    assert listed(rows) == [[rank] * 2, [1, 1], [rank] * 2]
    group = [mx.nd.full(2, rank), mx.nd.full(1, 2 * rank, dtype="float16")]
    assert [listed(x) for x in hvd.grouped_allreduce_(group)] == [[0.5, 0.5], [1]]


@table.case
def test_plain_forms_keep_their_input():
    x = mx.nd.full(2, rank + 1)
    with pytest.warns(DeprecationWarning):
        assert listed(hvd.allreduce(x, False, "name", 3)) == [3, 3]
    output, received = hvd.alltoall(x, splits=mx.nd.array([0, 2], dtype="int32"))
    assert (output.shape, listed(received)) == ((4 * rank,), [2 * rank] * 2)
    assert listed(x) == [rank + 1] * 2
    assert hvd.allgather_object(rank) == [0, 1] and hvd.broadcast_object(rank, 1) == 1


TRAINERS = {
    "plain": dict,
    "fp16": lambda: {"compression": hvd.Compression.fp16},
    "grouped": lambda: {"num_groups": 2, "gradient_predivide_factor": 2},
}


@table.case(settings=TRAINERS)
def test_gluon_trains_like_one_process_from_deferred_parameters(settings):
    batches = np.random.default_rng(0).normal(size=(4, 2, 8, 3))

    def train(make_trainer, batches, seed):
        mx.random.seed(seed)
        net = mx.gluon.nn.HybridSequential(prefix="net")
        with net.name_scope():
            net.add(mx.gluon.nn.Dense(4, "tanh"), mx.gluon.nn.Dense(1))
        net.initialize(mx.init.Xavier())
        net.hybridize()
        trainer = make_trainer(net.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.5})
        for batch in map(mx.nd.array, batches):
            with mx.autograd.record():
                loss = (net(batch) - batch[:, :1]) ** 2
            loss.backward()
            trainer.step(len(batch))
        return net[0].weight.data().asnumpy()

    def distributed(params, *arguments):
        hvd.broadcast_parameters(params, root_rank=1)
        return hvd.DistributedTrainer(params, *arguments, **settings())

    together = train(distributed, batches[:, rank], seed=rank)
    alone = train(mx.gluon.Trainer, batches.reshape(4, 16, 3), seed=1)
    np.testing.assert_allclose(together, alone, atol=1e-3)


@table.case
def test_the_module_api():
    output = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True, name="line")
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(output, name="softmax"))
    data = mx.io.NDArrayIter(np.ones((2, 1)), np.full((2, 1), 1 + 2 * rank), batch_size=1)
    params = {"line_weight": mx.nd.full((1, 1), rank)}
    hvd.broadcast_parameters(params)
    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=0.2))
    module.fit(data, eval_metric="mse", optimizer=optimizer, arg_params=params, num_epoch=1)
    assert module.get_params()[0]["line_weight"].asscalar() == pytest.approx(0.72)

    optimizer.set_learning_rate(0.5)
    saved = pickle.dumps(optimizer)
    assert b"horovod" not in saved and pickle.loads(saved).learning_rate == 0.5


@table.case
def test_sparse_gradients():
    layer = mx.gluon.nn.Embedding(3, 1, sparse_grad=True, weight_initializer="zeros")
    layer.initialize()
    trainer = hvd.DistributedTrainer(layer.collect_params(), "sgd", {"learning_rate": 1})
    with mx.autograd.record():
        loss = layer(mx.nd.array([rank, 2]))
    loss.backward()
    trainer.step(1)
    assert listed(layer.weight.data()) == [[-0.5], [-0.5], [-1]]


def deferred_line(start):
    net = mx.gluon.nn.Dense(1, weight_initializer=mx.init.Constant(start), prefix="line")
    net.initialize()
    return net


@table.case
def test_an_optimizer_stays_distributed_after_its_states_are_loaded():
    net = deferred_line(0)
    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=1, momentum=0.5))
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer)
    for _ in range(2):
        with mx.autograd.record():
            loss = net(mx.nd.full((1, 1), 1 + 2 * rank))
        loss.backward()
        trainer.step(1)
        trainer.save_states(f"states{rank}")
        trainer.load_states(f"states{rank}")
    assert listed(net.weight.data()) == [[-2 - 3]]


@table.case
def test_only_the_root_needs_to_know_the_shapes():
    net, ones = deferred_line(5 + rank), mx.nd.ones((1, 2))
    if rank == 1:
        net(ones)
        with pytest.raises(ValueError, match="rank 0 can't send.*lineweight"):
            hvd.broadcast_parameters({"lineweight": net.weight}, root_rank=0)
    else:
        hvd.broadcast_parameters({"lineweight": deferred_line(0).weight}, root_rank=0)
    hvd.broadcast_parameters(net.collect_params(), root_rank=1)
    assert listed(net(ones)) == [[12]]


def numbered_chain(first):
    """Three 1 x 1 layers that MXNet numbers from `first`, with the weights 1, 2 and 3 on rank 0."""
    with mx.name.NameManager():
        for _ in range(first):
            mx.gluon.nn.Dense(1)
        net = mx.gluon.nn.Sequential()
        for start in (1, 2, 3):
            start = mx.init.Constant(0 if rank else start)
            net.add(mx.gluon.nn.Dense(1, use_bias=False, weight_initializer=start))
    net.initialize()
    return net


def step_chain(net, trainer):
    with mx.autograd.record():
        loss = net(mx.nd.ones((1, 1)))
    loss.backward()
    trainer.step(1)
    return [layer.weight.data().asscalar() for layer in net]


@table.case(first=[1, 9])
def test_parameters_match_though_one_rank_has_built_other_blocks_first(first):
    net = numbered_chain(first * rank)
    hvd.broadcast_parameters(net.collect_params())
    trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", {"learning_rate": 1})
    assert step_chain(net, trainer) == [1 - 6, 2 - 3, 3 - 2]


@table.case
def test_parameters_that_cannot_be_matched_are_refused():
    net = numbered_chain(9 * rank)  # Gluon's own trainer updates dense10 before dense9.
    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD())
    with pytest.raises(hvd.HorovodInternalError, match="different orders"):
        step_chain(net, mx.gluon.Trainer(net.collect_params(), optimizer))

    net[rank].weight.grad_req = "null"
    with pytest.raises(hvd.HorovodInternalError, match="different variables"):
        step_chain(net, hvd.DistributedTrainer(net.collect_params(), "sgd"))
    with pytest.raises(hvd.HorovodInternalError, match="rank 1 are not.*fc0_weight"):
        hvd.broadcast_parameters({f"fc{rank}_weight": mx.nd.ones(1)})


@table.case
def test_the_wrapper_shows_the_optimizers_attributes_and_overrides():
    class Counting(mx.optimizer.SGD):
        steps = 0

        def update(self, *args):
            self.steps += 1
            super().update(*args)

        def set_learning_rate(self, rate):
            super().set_learning_rate(2 * rate)

    optimizer, weight = hvd.DistributedOptimizer(inner := Counting()), mx.nd.zeros(1)
    optimizer.set_learning_rate(0.5)
    optimizer.update(0, weight, mx.nd.full(1, rank + 1), None)
    assert (optimizer.steps, optimizer.learning_rate, listed(weight)) == (1, 1, [-1.5])
    assert vars(optimizer) is vars(inner)
