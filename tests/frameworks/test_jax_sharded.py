"""The sharded Optax wrapper, against the plain optimizer in one process on the whole batch."""

import copy
import functools
import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness import CaseTable, Layout, fake_nvidia, run

CPU = {"JAX_PLATFORMS": "cpu"}
SLOW = (pytest.mark.extended,)
# Odd sizes, a scalar, an empty parameter, and fewer rows than ranks.
SHAPES = {"wide": (2, 37), "deep": {"kernel": (13, 9), "bias": (9,)}, "gain": (), "none": (0, 3)}
SHAPES |= {"filter": (3, 1, 2, 5), "row": (1, 11)}


def setup():
    global jax, jnp, optax, hvd, rank, size, gpu
    import jax
    import jax.numpy as jnp
    import optax

    import horovod.jax as hvd

    hvd.init(process_sets="dynamic")
    rank, size = hvd.rank(), hvd.size()
    if os.environ.get("HVD_TEST_MEMORY"):
        import xla_gpu

        gpu = xla_gpu.XlaGpu(rank)


TWO = Layout("2", "localhost:2", CPU)
THREE = Layout("2+1", "localhost:2,127.0.0.1:1", CPU)
FOUR = Layout("4", "localhost:4", CPU | {"HVD_JAX_THROUGH_HOST": 1})
SLOW_THREE = Layout("3", "localhost:3", CPU, SLOW)
SLOW_FOUR = Layout("2+2", "localhost:2,127.0.0.1:2", CPU, SLOW)
GPU = Layout("gpu", "localhost:2", CPU | fake_nvidia.environment(), (*SLOW, fake_nvidia.needed))
table = CaseTable(TWO, SLOW_THREE, setup=setup)


def random_tree(seed, shapes=SHAPES, dtype="float32"):
    generator = np.random.default_rng(seed)
    make = lambda shape: generator.normal(size=shape).astype(dtype)  # noqa: E731
    return jax.device_put(jax.tree.map(make, shapes, is_leaf=lambda it: type(it) is tuple))


def stepper(optimizer, runner=None, **extra):
    """The loss is the mean of squared distances to the `targets`."""

    def step(params, state, targets):
        def gradient(weight, *goals):
            return (sum(weight - goal for goal in goals) / len(goals)).astype(weight.dtype)

        gradients = jax.tree.map(gradient, getattr(params, "fast", params), *targets)
        updates, state = optimizer.update(gradients, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return runner(step) if runner else jax.jit(step, donate_argnums=1)


def targets_of(step, ranks, **options):
    return [random_tree([step, it], **options) for it in ranks]


def assert_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), wanted in zip(
        jax.tree_util.tree_leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (got.shape, got.dtype) == (jnp.shape(wanted), jnp.result_type(wanted))
        if jnp.issubdtype(got.dtype, jax.dtypes.prng_key):
            got, wanted = jax.random.key_data(got), jax.random.key_data(wanted)
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert_allclose(got, wanted, tolerance, tolerance, err_msg=str(path))


def assert_same_bits(tree, process_set=None):
    bits = [np.asarray(it).tobytes() for it in jax.tree.leaves(tree)]
    everyone = hvd.allgather_object(bits, process_set=process_set or hvd.global_process_set)
    assert all(it == bits for it in everyone)


def compare(inner, *, runner=None, tolerance=2e-5, extra=None, wrapper=None, wrap=None, **options):
    """Trains both ways, and compares the parameters and the whole state."""
    optimizer = hvd.DistributedOptimizer(inner, sharded=True, **wrapper or {})
    params = expected = (wrap or (lambda it: it))(random_tree(0, **options))
    state, plain = optimizer.init(params), inner.init(params)
    step = stepper(optimizer, runner, **extra or {})
    plain_step = stepper(inner, jax.jit, **extra or {})
    structure = jax.tree.structure(state)
    for number in range(4):
        params, state = step(params, state, targets_of(number, [rank], **options))
        expected, plain = plain_step(expected, plain, targets_of(number, range(size), **options))
    assert jax.tree.structure(state) == structure
    assert_close((params, optimizer.full_state(state)), (expected, plain), tolerance)
    assert_same_bits(params)


def clipped_adamw():
    schedule = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)
    decays = functools.partial(jax.tree.map, lambda it: it.ndim > 1)
    return optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1, mask=decays)
    )


def partitioned():
    def labels(params):
        return dict.fromkeys(params, "adam") | {"wide": "frozen", "deep": "lars"}

    parts = {"adam": optax.adam(0.1), "frozen": optax.set_to_zero(), "lars": optax.lars(10.0)}
    return optax.multi_transform(parts, labels)


def with_a_list_for_its_state():
    """No path in this state tells whose leaf it is."""

    def update(gradients, state, params=None):
        leaves, structure = jax.tree.flatten(gradients)
        state = [0.5 * old + new.ravel() for old, new in zip(state, leaves, strict=True)]
        updates = [-0.1 * it.reshape(like.shape) for it, like in zip(state, leaves, strict=True)]
        return jax.tree.unflatten(structure, updates), state

    def init(params):
        return [jnp.zeros(it.size) for it in jax.tree.leaves(params)]

    return optax.GradientTransformation(init, update)


def muon():
    return optax.contrib.muon(0.1)


def adafactor():
    return optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9)


WITHOUT_EMPTY = {name: shape for name, shape in SHAPES.items() if name != "none"}
COMMON = {
    "partitioned": partitioned,
    "multi_steps": lambda: optax.MultiSteps(clipped_adamw(), 2),
    "list": with_a_list_for_its_state,
}


@table.case(layouts=[TWO, THREE, FOUR, SLOW_FOUR, GPU])
def test_parameters_that_are_cut():
    compare(clipped_adamw())


@table.case(layouts=[THREE, SLOW_FOUR, GPU])
def test_parameters_that_stay_whole():
    compare(optax.chain(optax.clip_by_global_norm(1.0), adafactor()))


@table.case(make=COMMON)
def test_common_optimizers(make):
    compare(make(), shapes=WITHOUT_EMPTY)


FURTHER = [
    *("adabelief", "adadelta", "adagrad", "adamax", "adan", "amsgrad", "fromage", "lars", "lion"),
    *("nadamw", "novograd", "optimistic_adam_v2", "radam", "rmsprop", "rprop", "sign_sgd", "sm3"),
    *("yogi", "contrib.acprop", "contrib.ademamix", "contrib.adopt", "contrib.cocob"),
    *("contrib.dadapt_adamw", "contrib.dog", "contrib.dowg", "contrib.schedule_free_adamw"),
]


@table.case(layouts=[SLOW_THREE], name=FURTHER)
def test_further_optimizers(name):
    make = functools.reduce(getattr, name.split("."), optax)
    shapes = {key: it for key, it in WITHOUT_EMPTY.items() if it or name != "sm3"}
    compare(make(0.1), shapes=shapes, tolerance=2e-4)


@table.case(
    layouts=[SLOW_THREE],
    make={
        "sgd": lambda: optax.sgd(0.1),
        "lamb": lambda: optax.lamb(0.1),
        "muon": muon,
        "prodigy": lambda: optax.contrib.prodigy(),
        "noisy": lambda: optax.chain(optax.add_noise(0.1, 0.5, key=1), optax.sgd(0.1, 0.9)),
        "ema": lambda: optax.chain(optax.adam(0.1), optax.ema(0.9)),
        "mechanize": lambda: optax.contrib.mechanize(optax.adam(0.1)),
        "block_rms": lambda: optax.chain(optax.clip_by_block_rms(0.5), optax.adam(0.1)),
        "unitwise": lambda: optax.chain(optax.adaptive_grad_clip(0.5), optax.sgd(0.1, 0.9)),
        "centralize": lambda: optax.chain(optax.centralize(), optax.adam(0.1)),
        "apply_every": lambda: optax.chain(optax.apply_every(2), optax.adam(0.1)),
    },
)
def test_further_transformations(make):
    compare(make(), shapes=WITHOUT_EMPTY, tolerance=2e-4)


def with_the_older_generator(gradient):
    with jax.threefry_partitionable(False):
        return gradient + jax.random.normal(jax.random.key(0), gradient.shape)


def with_a_key_from_the_gradient(gradient):
    key = jax.random.fold_in(jax.random.key(0), gradient.argmax())
    return gradient + jax.random.normal(key, gradient.shape)


def by_platform(gradient):
    def for_a_tpu(array):
        return jax.ffi.ffi_call("unknown", jax.ShapeDtypeStruct(array.shape, array.dtype))(array)

    return jax.lax.platform_dependent(gradient, tpu=for_a_tpu, default=jnp.sin)


@table.case(
    change={
        "transposing broadcast": lambda it: jax.lax.broadcast_in_dim(it, (1, 4, 4), (2, 1))[0],
        "transposing reshape": lambda it: jax.lax.reshape(it, (4, 4), (1, 0)),
        "generator": with_the_older_generator,
        "key": with_a_key_from_the_gradient,
        "platform": by_platform,
    }
)
def test_unusual_operations(change):
    compare(optax.stateless_with_tree_map(lambda it, _: change(it)), shapes=(4, 4))


@table.case
def test_a_parameter_that_is_named_like_a_field_of_the_state():
    compare(optax.adam(0.1), shapes={"mu": {"kernel": (5,)}, "kernel": (5,)})


@table.case
def test_a_state_in_float8():
    values = jnp.arange(6.0)
    state = optax.TraceState(values.astype(jnp.float8_e4m3fn))
    inner = optax.GradientTransformation(lambda _: state, lambda it, old, _: (it, old))
    optimizer = hvd.DistributedOptimizer(inner, sharded=True)
    assert_close(optimizer.full_state(optimizer.init(values)), state, 0)


@table.case(layouts=[SLOW_THREE])
def test_lookahead():
    compare(optax.lookahead(optax.adam(0.1), 2, 0.5), wrap=optax.LookaheadParams.init_synced)


@table.case
def test_outside_jit():
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9))
    compare(inner, runner=lambda step: step, shapes=[(5, 3), ()])


@table.case
def test_in_a_scan():
    def runner(step):
        return jax.jit(
            lambda params, state, targets: jax.lax.scan(
                lambda carry, _: (step(*carry, targets), None), (params, state), length=1
            )[0]
        )

    compare(optax.adam(0.1), runner=runner, shapes=(7, 3))


@table.case
def test_bfloat16():
    compare(optax.sgd(0.1, 0.9, accumulator_dtype="float32"), dtype="bfloat16", tolerance=0.03)


class Reversing:
    compress = staticmethod(lambda tensor: (jnp.flip(tensor), None))
    decompress = staticmethod(lambda tensor, context: jnp.flip(tensor))


@table.case(kind=["fp16", "own compressor", "predivide"])
def test_settings_of_the_reduction(kind):
    wrapper, tolerance = {
        "fp16": ({"compression": hvd.Compression.fp16}, 3e-3),
        "own compressor": ({"compression": Reversing}, 2e-5),
        "predivide": ({"gradient_predivide_factor": 4.0}, 2e-5),
    }[kind]
    compare(optax.sgd(0.1, 0.9), wrapper=wrapper, tolerance=tolerance, shapes=[(7, 3), (2,)])


@table.case(op=["Sum", "Adasum"], layouts=[TWO])
def test_other_operations_match_the_unsharded_wrapper(op):
    params, gradients = random_tree(0, (7, 3)), random_tree(rank + 1, (7, 3))
    both = [
        hvd.DistributedOptimizer(optax.sgd(1.0, 0.9), op=getattr(hvd, op), sharded=it)
        for it in (True, False)
    ]
    assert_close(*(jax.jit(it.update)(gradients, it.init(params))[0] for it in both))


@table.case
def test_a_nan_in_one_row_makes_all_ranks_skip_the_step():
    optimizer = hvd.DistributedOptimizer(optax.apply_if_finite(optax.adam(0.1), 3), sharded=True)
    good = random_tree(0, [(7, 3), (2,)])
    bad = [good[0].at[-1, -1].set(np.nan if rank == 0 else 1), good[1]]
    update = jax.jit(optimizer.update)
    updates, state = update(bad, optimizer.init(good))
    assert state.total_notfinite == 1 and not any(it.any() for it in updates)
    updates, state = update(good, state)
    assert_close(updates, [-0.1 * jnp.sign(it) for it in good], 1e-4)


@table.case
def test_the_state_keeps_its_fields_and_the_optimizer_its_methods():
    inner = optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(1.0, momentum=0.5), 1)
    optimizer, ones = hvd.DistributedOptimizer(inner, sharded=True), jnp.ones(5)
    state = optimizer.init(ones)
    state.inner_opt_state.hyperparams["learning_rate"] = 0.25
    updates, state = jax.jit(optimizer.update)(ones, state)
    assert updates.tolist() == [-0.25] * 5 and optimizer.has_updated(state)


@table.case
def test_keyword_arguments_of_update():
    optimizer = hvd.DistributedOptimizer(optax.polyak_sgd(), sharded=True)
    ones = jnp.ones(4)
    updates, _ = jax.jit(optimizer.update)(4 * ones, optimizer.init(ones), ones, value=2.0 * rank)
    assert_allclose(updates, -(size - 1) / 16)

    def update(gradients, state, params=None, *, decay):
        return state + gradients, decay * (state + gradients)

    inner = optax.GradientTransformationExtraArgs(jnp.ones_like, update)
    optimizer = hvd.DistributedOptimizer(inner, sharded=True)
    with pytest.raises(TypeError, match=r"decay.*give examples"):
        optimizer.init(ones)
    _, state = optimizer.update(ones, optimizer.init(ones, decay=1.0), decay=0.25)
    assert optimizer.full_state(state).tolist() == [0.5] * 4


@table.case(
    layouts=[TWO, SLOW_FOUR],
    make={"adamw": clipped_adamw, "muon": muon, "partitioned": partitioned},
)
def test_each_rank_holds_its_share_of_the_bytes(make):
    shapes = {"wide": (300, 200), "deep": [(40, 40)] * 8, "gain": (), "none": (0,)}
    params, inner = random_tree(0, shapes | {"filter": (1001,), "row": (99999,)}), make()
    state = hvd.DistributedOptimizer(inner, sharded=True).init(params)
    plain = jax.eval_shape(inner.init, params)
    own, whole = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(t)) for t in (state, plain)
    )
    assert own <= 1.01 * whole / size


@table.case(shape=[(1, 1, 60, 8), (3, 3, 20, 8), (5, 12, 8)])
def test_an_array_with_a_short_first_axis_is_cut_evenly(shape):
    state = hvd.DistributedOptimizer(optax.trace(0.9), sharded=True).init(random_tree(0, shape))
    assert state.trace.part.size == np.prod(shape) // size


@table.case(layouts=[TWO])
def test_clipping_adds_one_small_collective_and_frozen_parameters_send_nothing():
    def sent(inner):
        optimizer, params = hvd.DistributedOptimizer(inner, sharded=True), random_tree(0)
        state = jax.eval_shape(optimizer.init, params)
        equations = jax.make_jaxpr(optimizer.update)(params, state, params).eqns
        calls = [it for it in equations if it.primitive.name == "hvd_collective"]
        return [sum(it.aval.size for it in call.invars) for call in calls]

    total = sum(it.size for it in jax.tree.leaves(random_tree(0)))
    flip = optax.stateless_with_tree_map(lambda gradient, _: jnp.flip(gradient))
    whole = optax.chain(flip, optax.clip_by_global_norm(1.0), optax.sgd(0.1))
    for inner in clipped_adamw(), whole:
        gradients, scalars, updates = sent(inner)
        assert gradients == total and scalars + updates < total + 10
    assert sent(partitioned())[0] == total - 2 * 37


@table.case(layouts=[THREE])
def test_a_process_set_and_a_state_from_another_size():
    inner, options = optax.adam(0.1), {"shapes": [(7, 3), (2,)]}
    pair = hvd.add_process_set([0, 2])
    everyone = hvd.DistributedOptimizer(inner, sharded=True)
    some = hvd.DistributedOptimizer(inner, sharded=True, process_set=pair)
    params = random_tree(0, **options)
    expected = stepper(inner)(params, inner.init(params), targets_of(0, range(3), **options))
    params, state = stepper(everyone)(
        params, everyone.init(params), targets_of(0, [rank], **options)
    )
    if rank != 1:
        with pytest.raises(ValueError, match="another optimizer or process set"):
            some.update(params, state)
    saved = pickle.dumps(everyone.full_state(state))

    state = some.shard_state(pickle.loads(saved), params)
    params, state = stepper(some)(params, state, targets_of(1, [rank], **options))
    expected = stepper(inner)(*expected, targets_of(1, [1] if rank == 1 else [0, 2], **options))
    assert_close((params, some.full_state(state)), expected)
    if rank != 1:
        with pytest.raises(NotImplementedError, match="process set"):
            hvd.elastic.JaxState(inner=state)
    hvd.remove_process_set(pair)


@table.case
def test_an_update_takes_the_plain_state():
    inner, ones = optax.sgd(1.0, 0.5), jnp.ones(6)
    optimizer = hvd.DistributedOptimizer(inner, sharded=True)
    _, plain = inner.update(jnp.arange(6.0), inner.init(ones))
    updates, state = jax.jit(optimizer.update)(ones, plain)
    assert_array_equal(updates, -1 - np.arange(6) / 2)
    assert jax.tree.structure(state) == jax.tree.structure(optimizer.init(ones))


@table.case
def test_a_share_does_not_pass_for_the_whole():
    inner, ones = optax.sgd(1.0, 0.5), jnp.ones(6)
    optimizer = hvd.DistributedOptimizer(inner, sharded=True)
    state = optimizer.init(ones)
    for misuse in pickle.dumps, copy.deepcopy, hvd.allreduce, lambda it: np.asarray(it[0].trace):
        with pytest.raises(TypeError, match="full_state"):
            misuse(jax.device_get(state))
    with pytest.raises(ValueError, match="full_state"):
        hvd.DistributedOptimizer(inner).update(ones, state)
    with pytest.raises(ValueError, match="sharded already"):
        optimizer.shard_state(state, ones)
    # As from a file of leaves that another rank has written. The parts have equal shapes.
    leaves = hvd.allgather_object(jax.device_get(jax.tree.leaves(state)))[rank - 1]
    with pytest.raises(ValueError, match=f"not the share of member {rank}"):
        optimizer.update(ones, jax.tree.unflatten(jax.tree.structure(state), leaves))


@table.case
def test_broadcast_parameters_keeps_shares_that_belong_together():
    inner, own = optax.inject_hyperparams(optax.adagrad)(rank + 1.0), jnp.full(6, rank + 1.0)
    optimizer = hvd.DistributedOptimizer(inner, sharded=True)
    params, state = hvd.broadcast_parameters((own, optimizer.init(own)))
    assert_close(optimizer.full_state(state), hvd.broadcast_parameters(inner.init(own)))

    loaded = optimizer.shard_state(inner.update(own, inner.init(own))[1], params)
    copying = hvd.DistributedOptimizer(optax.contrib.schedule_free_sgd(), sharded=True)
    for tree in (loaded if rank == 0 else state), copying.init(own):
        for use in hvd.broadcast_parameters, optimizer.full_state:
            with pytest.raises(ValueError, match="not parts of one state"):
                use(tree)
        with pytest.raises(ValueError, match="not parts of one state"):
            hvd.elastic.JaxState(inner=tree).sync()


@table.case
def test_what_can_not_be_sharded_is_refused():
    params = random_tree(0, [(7, 3), (2,)])
    for inner in optax.lbfgs(0.1, linesearch=None), optax.flatten(optax.adam(0.1)):
        with pytest.raises(NotImplementedError, match="can't be sharded"):
            hvd.DistributedOptimizer(inner, sharded=True).init(params)
    optimizer, ones = hvd.DistributedOptimizer(optax.sgd(1.0, 0.5), sharded=True), jnp.ones(6)
    state = optimizer.init(ones)
    with pytest.raises(NotImplementedError, match="vmap"):
        jax.vmap(lambda it: optimizer.update(it, state)[0])(jnp.ones((2, 6)))
    with pytest.raises(NotImplementedError, match="differentiated"):
        jax.grad(lambda it: optimizer.update(it, state)[0].sum())(ones)


@table.case(layouts=[TWO])
def test_an_update_fails_while_a_rank_is_in_join():
    optimizer, ones = hvd.DistributedOptimizer(optax.sgd(1.0, 0.5), sharded=True), jnp.ones(6)
    if rank == 0:
        with pytest.raises(hvd.HorovodInternalError, match="join"):
            optimizer.update(ones, optimizer.init(ones))
    hvd.join()


@table.case
def test_an_elastic_state_restores_its_shares():
    optimizer, ones = hvd.DistributedOptimizer(optax.sgd(1.0, 0.5), sharded=True), jnp.ones(7)
    state = hvd.elastic.JaxState(inner=optimizer.init(ones))
    update = jax.jit(lambda it: optimizer.update(jnp.arange(7.0), it)[1], donate_argnums=0)

    def momentum_after(*calls):
        for call in (*calls, state.restore):
            call()
        return optimizer.full_state(state.inner)[0].trace

    def step():
        state.inner = update(state.inner)

    def negate():
        state.inner = jax.tree.map(lambda it: -it if it.dtype == "float32" else it, state.inner)

    assert_array_equal(momentum_after(step), 0)
    assert_array_equal(momentum_after(state.sync, step, state.commit, step), np.arange(7))
    assert_array_equal(momentum_after(negate, state.commit, step), -np.arange(7))
    assert_array_equal(momentum_after(negate, state.save, step), np.arange(7))
    assert_array_equal(momentum_after(step, state.sync, step), 1.5 * np.arange(7))


def start_from_different_states():
    setup()
    inner, ones = optax.sgd(1.0, 0.5), jnp.ones(6)
    optimizer = hvd.DistributedOptimizer(inner, sharded=True)
    state = optimizer.shard_state(inner.update(rank * ones, inner.init(ones))[1], ones)
    update = jax.jit(optimizer.update)
    for _ in range(5):
        _, state = update(ones, state, ones)


@pytest.mark.extended
def test_the_guard_notices_shares_of_different_states():
    assert "the origin of the sharded state" in run(start_from_different_states, env=CPU).stderr
