"""What is particular to horovod.jax. test_adapters.py has the plain collectives."""

import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import CaseTable


def setup():
    global jax, jnp, optax, hvd, rank
    import jax
    import jax.numpy as jnp
    import optax

    import horovod.jax as hvd

    hvd.init()
    rank = hvd.rank()


table = CaseTable(setup=setup)
RUNNERS = {"eager": lambda function: function, "jit": lambda function: jax.jit(function)}


def plain(tree):
    return jax.tree.map(lambda leaf: leaf.tolist(), tree)


@table.case(runner=RUNNERS)
def test_pytrees(runner):
    tree = {"a": (jnp.full(2, rank + 1.0), None), "b": [jnp.array([rank, 4])], "c": {}}

    def of(collective):
        result = plain(runner(collective)(tree))
        assert result["a"][1] is None and result["c"] == {}
        return result["a"][0], result["b"][0]

    assert of(hvd.allreduce) == ([1.5, 1.5], [0, 4])
    assert of(hvd.allgather) == ([1, 1, 2, 2], [0, 4, 1, 4])
    assert of(lambda x: hvd.broadcast(x, 1)) == ([2, 2], [1, 4])
    assert of(hvd.alltoall) == ([1, 2], [[0, 1], [4, 4]][rank])
    assert of(lambda x: hvd.reducescatter(x, op=hvd.Sum)) == ([3], [[1], [8]][rank])


@table.case(runner=RUNNERS)
def test_leaves_meet_by_their_keys(runner):
    pairs = [("a", jnp.ones(2)), ("b", jnp.full(2, 10.0))]
    tree = collections.OrderedDict(pairs[::-1] if rank else pairs)
    for collective in (runner(hvd.allreduce), runner(hvd.alltoall), hvd.broadcast_parameters):
        assert dict(plain(collective(tree))) == {"a": [1, 1], "b": [10, 10]}
        errors = hvd.HorovodInternalError, jax.errors.JaxRuntimeError
        with pytest.raises(errors, match="different variables, keys"):
            jax.block_until_ready(collective(dict([pairs[rank]])))
        assert jax.jit(hvd.allreduce)(1.0) == 1


# The collective, and each rank's gradient of (rank + 1) * sum(collective(x)), for 3 ones as x.
GRADIENTS = {
    "allreduce": (lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2), [[6] * 3] * 2),
    "average": (lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16), [[1.5] * 3] * 2),
    "allgather": (lambda x: hvd.allgather(x) * jnp.arange(6), [[0, 1.5, 3], [4.5, 6, 7.5]]),
    "broadcast": (lambda x: hvd.broadcast(x, 1), [[0] * 3, [1.5] * 3]),
    "alltoall": (lambda x: hvd.alltoall(x[:2]), [[1, 2, 0]] * 2),
    "reducescatter": (lambda x: hvd.reducescatter(x, op=hvd.Sum), [[2, 2, 4]] * 2),
    "with integers": (lambda x: hvd.allreduce([jnp.arange(2), x], name="n")[1], [[1.5] * 3] * 2),
}


@table.case(runner=RUNNERS, case=GRADIENTS)
def test_gradients(runner, case):
    collective, expected = case
    gradient = jax.grad(lambda x: (rank + 1) * collective(x).sum())
    assert_allclose(runner(gradient)(jnp.ones(3)), expected[rank])


# The collective, the same on all ranks' inputs in one process, and the number that the collective's
# gradient divides by.
ON_ALL_INPUTS = {
    "allreduce": (lambda x: hvd.allreduce(x), lambda xs: jnp.stack([xs.mean(0)] * 2), 1),
    "allgather": (lambda x: hvd.allgather(x), lambda xs: jnp.stack([xs] * 2), 2),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda xs: jnp.stack([xs[1]] * 2), 2),
    "alltoall": (lambda x: hvd.alltoall(x), lambda xs: xs.T, 1),
}


@table.case(runner=RUNNERS, case=ON_ALL_INPUTS)
def test_a_gradient_penalty_is_that_of_one_process(runner, case):
    collective, on_all_inputs, divisor = case

    def penalty_gradient(outputs_of, divisor):
        slope = jax.grad(lambda x: (outputs_of(x) ** 3).sum() / divisor)
        return jax.grad(lambda x: (slope(x) ** 2).sum() / divisor)

    inputs = jnp.array([[1, 2], [-3, 0.5]])
    ours = runner(penalty_gradient(collective, 1))(inputs[rank])
    assert_allclose(ours, jax.jit(penalty_gradient(on_all_inputs, divisor))(inputs)[rank], 1e-5)


@table.case(runner=RUNNERS)
def test_ranks_whose_losses_use_different_collectives_get_an_error(runner):
    gradient = jax.grad(lambda x: [hvd.allreduce(x), hvd.allreduce(2 * x)][rank])
    with pytest.raises((hvd.HorovodInternalError, jax.errors.JaxRuntimeError), match="gradients"):
        runner(gradient)(1.0).block_until_ready()
    assert jax.jit(hvd.allreduce)(1.0) == 1


@table.case
def test_a_constant_is_reduced_on_every_call_and_even_if_unused():
    @jax.jit
    def step():
        total = hvd.allreduce(1.0, op=hvd.Sum)
        return total if rank else 0

    assert [step() for _ in range(3)] == [2 * rank] * 3


@table.case
def test_scan_and_cond():
    def body(total, i):
        return total + jax.lax.cond(i % 2, hvd.allreduce, jnp.zeros_like, i * (rank + 1.0)), None

    assert jax.lax.scan(body, 0.0, jnp.arange(6))[0] == 1.5 * (1 + 3 + 5)


@table.case
def test_compiled_and_plain_calls_keep_the_programs_order():
    slow = jax.jit(lambda x: hvd.allreduce(jnp.linalg.matrix_power(x, 64).sum(), op=hvd.Sum))
    for _ in range(5):
        first = slow(jnp.eye(400 if rank else 2))
        assert (hvd.allreduce(1.0, op=hvd.Sum), first) == (2, 402)


@table.case
def test_large_arrays_under_jit():
    step = jax.jit(lambda x: hvd.allreduce(x * (rank + 1)) / 1.5)
    x = jnp.ones(1 << 22)
    for _ in range(5):
        x = step(x)
    assert x.min() == x.max() == 1


@table.case
def test_shapes_that_jit_cannot_know_say_what_to_do():
    with pytest.raises(ValueError, match="without splits"):
        jax.jit(lambda x: hvd.alltoall(x, [1, 1]))(jnp.ones(2))
    with pytest.raises(jax.errors.JaxRuntimeError, match="same shapes"):
        jax.jit(hvd.allgather)(jnp.ones(rank + 1)).block_until_ready()
    assert jax.jit(hvd.allreduce)(1.0) == 1


@table.case(runner=RUNNERS)
def test_two_ranks_train_like_one_on_the_whole_batch(runner):
    batches = np.random.default_rng(0).normal(size=(4, 2, 8, 3)).astype(np.float32)

    def train(optimizer, batches):
        def step(params, state, x):
            loss = lambda p: jnp.mean((jnp.tanh(x @ p["w"]) + p["b"] - x[:, 0]) ** 2)  # noqa: E731
            updates, state = optimizer.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        params, step = {"w": jnp.ones(3), "b": jnp.zeros(())}, runner(step)
        state = optimizer.init(params)
        for batch in batches:
            params, state = step(params, state, batch)
        return params["w"]

    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1))
    together = train(hvd.DistributedOptimizer(optimizer), batches[:, rank])
    assert_allclose(together, train(optimizer, batches.reshape(4, 16, 3)), rtol=1e-5)


@table.case(runner=RUNNERS)
def test_optimizers_that_steer_by_the_loss_see_its_average(runner):
    optimizer, weight = hvd.DistributedOptimizer(optax.polyak_sgd()), jnp.ones(())
    state = optimizer.init(weight)
    step, _ = runner(optimizer.update)(4 * weight, state, weight, value=rank + 1.0)
    assert step == -1.5 / 4
    with pytest.raises(NotImplementedError, match="line search"):
        optimizer.update(weight, state, weight, value=1.0, value_fn=jnp.square)


@table.case
def test_the_wrapper_has_the_optimizers_own_methods():
    optimizer = hvd.DistributedOptimizer(optax.MultiSteps(optax.sgd(1.0), 1))
    step, state = optimizer.update(jnp.array(rank + 1.0), optimizer.init(jnp.zeros(())))
    assert step == -1.5 and optimizer.has_updated(state)


@table.case
def test_broadcast_parameters_takes_keys_and_optimizer_state():
    tree = {"key": jax.random.key(rank), "state": optax.adam(1).init(jnp.ones(2)), "w": rank + 1.0}
    result = hvd.broadcast_parameters(tree, root_rank=1)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    assert result["key"] == jax.random.key(1) and result["w"] == 2


@table.case
def test_join():
    step = jax.jit(hvd.allreduce)
    results = [step(2.0) for _ in range(1 + 2 * rank)]
    assert (hvd.join(), results) == (1, [2, 1, 1][: 1 + 2 * rank])
    hvd.barrier()


@table.case
def test_elastic_state_survives_donation():
    state = hvd.elastic.JaxState(params={"w": jnp.full(2, rank + 1.0)}, step=rank + 5)
    state.sync()
    jax.jit(lambda params: jax.tree.map(jnp.sin, params), donate_argnums=0)(state.params)
    state.step = 9
    state.restore()
    assert (plain(state.params), state.step) == ({"w": [1, 1]}, 5)


@table.case
def test_a_newcomer_takes_the_holders_trees_whatever_its_own():
    holders = {
        "params": {"a": jnp.ones(2), "b": jnp.arange(3)},
        "slots": optax.adam(1).init(jnp.ones(1)),
        "grown": [jnp.ones(4, jnp.bfloat16)],
        "absent": jax.random.key(7),
        "step": 5,
    }
    newcomers = {
        "params": {"b": jnp.zeros(2), "c": jnp.zeros(3, int)},
        "slots": None,
        "grown": [jnp.zeros(1)],
        "step": jnp.zeros(()),
        "extra": jnp.zeros(1),
    }
    state = hvd.elastic.JaxState(**(newcomers if rank else holders))
    state.sync()
    state.params = {"pruned": jnp.zeros(1)}
    state.restore()
    assert repr({name: getattr(state, name) for name in holders}) == repr(holders)
    assert not hasattr(state, "extra")


@table.case
def test_a_numpy_integer_is_never_cut_short():
    def state(tokens):
        return hvd.elastic.JaxState(train=[jnp.zeros(1), tokens])

    for call in (hvd.allreduce, hvd.broadcast_parameters, state):
        with pytest.raises(OverflowError, match="JAX_ENABLE_X64"):
            call(np.int64(2**31))
    assert hvd.broadcast_parameters(np.int64(2**31 - 1 - rank)) == 2**31 - 1
