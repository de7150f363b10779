"""sharded=True in Keras 3, against the plain optimizer on the whole batch."""

import functools
import importlib
import io
import os
import pickle
import warnings
from contextlib import redirect_stderr
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness import CaseTable, Cluster, Layout

pytestmark = pytest.mark.skipif(
    not metadata.version("keras").startswith("3."), reason="TensorFlow has Keras 2 before 2.16"
)


def setup():
    global keras, hvd, rank, size, ends
    import keras

    on_tensorflow = os.environ["KERAS_BACKEND"] == "tensorflow"
    hvd = importlib.import_module("horovod.tensorflow.keras" if on_tensorflow else "horovod.keras")
    warnings.simplefilter("ignore")
    hvd.init(process_sets="dynamic")
    rank, size = hvd.rank(), hvd.size()
    ends = hvd.add_process_set([0, 2]) if size == 3 else hvd.global_process_set


def layouts(hosts, marks=()):
    return [
        Layout(f"{backend}-{hosts}", hosts, {"KERAS_BACKEND": backend}, marks)
        for backend in ("tensorflow", "torch", "jax")
    ]


ON_TENSORFLOW, ON_TORCH, _ = layouts("localhost:3")
*_, ON_JAX = layouts("localhost:3", [pytest.mark.extended])
THREE = ON_TENSORFLOW, ON_TORCH, ON_JAX
TWO = layouts("localhost:1,127.0.0.1:1", [pytest.mark.extended])
table = CaseTable(*THREE, *TWO, setup=setup, case_timeout=120)


def case_on_torch(function=None, /, **axes):
    """For shared code, as nothing is compiled there. With --extended, for the other layouts too."""
    if function is None:
        return lambda function: case_on_torch(function, **axes)
    rest = table.case(function, layouts=[ON_TENSORFLOW, ON_JAX, *TWO], **axes)
    globals()[f"{function.__name__}_elsewhere"] = pytest.mark.extended(rest)
    return table.case(function, layouts=[ON_TORCH], **axes)


STEPS = 4


def sharded(optimizer, **options):
    return hvd.DistributedOptimizer(optimizer, sharded=True, **options)


def net(optimizer, seed=0, **options):
    """The sizes are odd, and the last bias has fewer elements than there are ranks."""
    layers = [
        keras.layers.Embedding(7, 5),
        keras.layers.Flatten(),
        keras.layers.Dense(4, "tanh", kernel_constraint=keras.constraints.MaxNorm(1.0)),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input([2], dtype="int32"), *layers])
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(0, 0.5, it.shape) for it in model.get_weights()])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, ranks=None, steps=STEPS, **options):
    """On these ranks' samples, by default this rank's. No token comes twice in a step."""
    ranks, random = ranks or [rank], np.random.default_rng(1)
    tokens = np.array([random.permutation(7)[:6].reshape(3, 2) for _ in range(steps)])
    targets = random.normal(size=(steps, 3, 1))
    x, y = tokens[:, ranks].reshape(-1, 2), targets[:, ranks].reshape(-1, 1)
    model.fit(x, y, len(ranks), verbose=0, shuffle=False, **options)
    return model


def alone(optimizer, ranks=None, **options):
    model = net(optimizer, run_eagerly=keras.backend.backend() == "tensorflow")
    return fit(model, ranks or [*range(size)], **options)


def values(variables):
    return [it.numpy() for it in variables]


def assert_close(ours, theirs, tolerance=2e-5):
    for own, expected in zip(ours, theirs, strict=True):
        assert own.shape == expected.shape
        assert_allclose(own, expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(arrays, process_set=None):
    own = [it.tobytes() for it in arrays]
    every = hvd.allgather_object(own, process_set=process_set or hvd.global_process_set)
    assert every == [own] * len(every)


def assert_alike(model, expected, process_set=None):
    assert_same_bits(model.get_weights(), process_set)
    assert_close(model.get_weights(), expected.get_weights())
    with hvd.gathered_state(model.optimizer) as state:
        assert_close(state, values(expected.optimizer.variables))


def adamw(**options):
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.8)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.5, epsilon=1e-3, **options)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def adam(**options):
    return keras.optimizers.Adam(0.05, epsilon=1e-3, **options)


def lamb(**options):
    return keras.optimizers.Lamb(0.05, epsilon=1e-3, weight_decay=0.1, **options)


def scaled(optimizer):
    return keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=8.0, dynamic_growth_steps=3)


@table.case(
    make={
        "slices": lambda: adamw(clipnorm=0.3, use_ema=True, ema_overwrite_frequency=3),
        "wholes": lambda: scaled(lamb(global_clipnorm=0.5, gradient_accumulation_steps=2)),
    }
)
def test_fit_equals_one_process_on_the_whole_batch(make):
    assert_alike(fit(net(sharded(make()))), alone(make()))


@case_on_torch(
    make={
        "slices": lambda: scaled(adam(global_clipnorm=0.5, gradient_accumulation_steps=2)),
        "wholes": lambda: lamb(clipnorm=0.3, use_ema=True),
        "clipvalue": lambda: keras.optimizers.SGD(0.1, momentum=0.5, clipvalue=0.1),
    }
)
def test_more_settings_in_fit(make):
    assert_alike(fit(net(sharded(make()), steps_per_execution=2)), alone(make()))


def step(optimizer, gradients, variables):
    """On JAX, Keras can scale the loss only statelessly."""
    gradients = [it if it is None else keras.ops.convert_to_tensor(it) for it in gradients]
    if keras.backend.backend() != "jax" or not hasattr(optimizer, "inner_optimizer"):
        return optimizer.apply(gradients, variables)
    if not optimizer.built:
        optimizer.build(variables)
    before = [[it.value for it in each] for each in (optimizer.variables, variables)]
    after = optimizer.stateless_apply(before[0], gradients, before[1])
    for variable, value in zip(variables + optimizer.variables, sum(after, []), strict=True):
        variable.assign(value)


def descend(optimizer, combine, shapes=((5, 3), (7,), (), (2, 2, 2), (3, 4)), missing=None):
    """Three steps. `combine` makes the gradient to use from those of all ranks."""
    random = np.random.default_rng(0)
    variables = [keras.Variable(random.normal(size=it), dtype="float32") for it in shapes]
    for number in range(3):
        gradients = [combine(random.normal(size=(size, *it)).astype("f4")) for it in shapes]
        if missing is not None:
            gradients[missing[number]] = None
        step(optimizer, gradients, variables)
    return values(variables)


def own(gradients):
    return gradients[rank]


def mean(gradients):
    return gradients.mean(0)


def assert_descends_like_the_plain(make, combine=mean, options=None, **problem):
    optimizer, plain = sharded(make(), **options or {}), make()
    weights = descend(optimizer, own, **problem)
    assert_same_bits(weights)
    assert_close(weights, descend(plain, combine, **problem), 1e-4)
    with hvd.gathered_state(optimizer) as state:
        assert_close(state, values(plain.variables), 1e-4)


BUILT_IN = {
    **{name: {} for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "AdamW", "Ftrl")},
    **{name: {} for name in ("Lamb", "Lion", "Muon", "Nadam", "ScheduleFreeAdamW")},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.5, "nesterov": True},
}


@case_on_torch(name=list(BUILT_IN))
def test_each_built_in_optimizer(name):
    if not (cls := getattr(keras.optimizers, name, None)):
        pytest.skip("this Keras lacks it")
    assert_descends_like_the_plain(lambda: cls(0.1, **BUILT_IN[name] | {"weight_decay": 0.1}))


@case_on_torch
def test_an_unknown_optimizer_gets_whole_variables():
    class Normalized(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            norm = keras.ops.sqrt(keras.ops.sum(gradient * gradient))
            super().update_step(gradient / norm, variable, learning_rate)

    assert_descends_like_the_plain(lambda: Normalized(0.1, momentum=0.5))


@case_on_torch(make=[adam, lamb])
def test_missing_gradients_and_a_fixed_loss_scale(make):
    settings = {"global_clipnorm": 0.5, "loss_scale_factor": 4.0}
    assert_descends_like_the_plain(lambda: make(**settings), missing=[0, 4, 1])


@case_on_torch
def test_ranks_that_own_nothing():
    assert_descends_like_the_plain(lamb, shapes=[(3, 2)])


@case_on_torch(make=[adam, lamb])
def test_options_of_the_reduction(make):
    assert_descends_like_the_plain(make, lambda it: it.sum(0), {"op": hvd.Sum, "groups": 2})
    assert_descends_like_the_plain(make, mean, {"gradient_predivide_factor": 4.0})
    halved = descend(sharded(make(), compression=hvd.Compression.fp16), own)
    assert_same_bits(halved)
    assert_close(halved, exact := descend(make(), mean), 5e-3)
    assert not np.allclose(halved[0], exact[0], rtol=0, atol=1e-6)


@case_on_torch
def test_passes_are_summed():
    variable = keras.Variable([0.0] * 4)
    optimizer = sharded(keras.optimizers.SGD(1.0), op=hvd.Sum, backward_passes_per_step=2)
    for _ in range(5):
        step(optimizer, [np.arange(4, dtype="f4")], [variable])
    assert_array_equal(variable.numpy(), -4 * size * np.arange(4))


@case_on_torch
def test_a_process_set():
    """Where there are three ranks, the one in the middle trains alone."""
    model = fit(net(sharded(lamb(), process_set=ends)))
    if ends.included():
        assert_alike(model, alone(lamb(), ends.ranks), ends)
    else:
        assert_close(model.get_weights(), alone(lamb(), [rank]).get_weights())


@case_on_torch
def test_local_variables():
    local, shared = keras.Variable([0.0] * 4), keras.Variable([0.0] * 4)
    optimizer = sharded(keras.optimizers.SGD(1.0, momentum=0.5))
    optimizer.register_local_var(local)
    for _ in range(2):
        step(optimizer, [np.full(4, size * rank, "f4")] * 2, [local, shared])
    assert_allclose(
        [local.numpy(), shared.numpy()], [[-2.5 * rank] * 4, [-1.25 * size * (size - 1)] * 4]
    )
    with pytest.raises(ValueError, match="before the optimizer is built"):
        optimizer.register_local_var(shared)
    optimizer.global_clipnorm = 1.0
    with pytest.raises(ValueError, match="global_clipnorm"):
        step(optimizer, [np.ones(4, "f4")] * 2, [local, shared])


@table.case
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    variable, optimizer = keras.Variable([0.0] * 4), scaled(sharded(keras.optimizers.SGD(1.0)))
    for first in np.inf if rank == 1 else 8, 8:
        step(optimizer, [np.array([first, 8, 8, 8], "f4")], [variable])
    assert (variable.numpy().tolist(), optimizer.dynamic_scale.numpy()) == ([-2] * 4, 4)


LARGE = [(101, 97), *[(40, 41)] * 12, (1, 1, 64, 64), (2, 2, 16, 32), (97,), ()]


@case_on_torch(make=[adam, lamb])
def test_a_rank_keeps_its_share_and_no_more_travels(make):
    from horovod._keras.sharded import backends

    def counting(name, count):
        def call(tensors, *args, **options):
            results = original(tensors, *args, **options)
            sent[name] += sum(np.prod(it.shape) for it in count(tensors, results))
            return results

        original, sent[name] = getattr(backends, name), 0
        return mock.patch.object(backends, name, call)

    sent, optimizer = {}, sharded(make())
    variables = [keras.Variable(np.ones(shape, "f4")) for shape in LARGE]
    with (
        counting("reducescatter", lambda tensors, results: tensors),
        counting("allgather" if make is adam else "allgather_rows", lambda _, results: results),
    ):
        step(optimizer, values(variables), variables)
    elements = sum(it.size for it in values(variables))
    padding = len(LARGE) * (size - 1) if make is adam else 0
    assert all(elements <= it <= elements + padding for it in sent.values()), sent
    shares = optimizer._hvd_shares
    stand_ins = [it._value for it in shares.stand_ins.values() if it._value is not None]
    kept = sum(it.nbytes for it in values([*optimizer.variables, *stand_ins]))
    assert kept == pytest.approx(2 * 4 * elements / size, rel=0.01 if make is adam else 0.1)
    assert shares.whole() is None


def bytes_on_the_wire():
    """What this host sends in a sharded step, and in an unsharded one, for each layout."""
    setup()

    def sent():
        hvd.allgather_object(None)
        return int(Path("/proc/net/dev").read_text().split("eth0:")[1].split()[8])

    def cost(optimizer):
        variables = [keras.Variable(np.ones((rows, 1001), "f4")) for rows in (1500, 401, 300, 7)]
        step(optimizer, values(variables), variables)
        before = sent()
        step(optimizer, values(variables), variables)
        return sent() - before

    return [[cost(sharded(it())), cost(hvd.DistributedOptimizer(it()))] for it in (adam, lamb)]


@pytest.mark.extended
@pytest.mark.root
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_the_hosts_send_no_more_than_unsharded(backend):
    with Cluster(3) as cluster:
        options = {"hosts": cluster.host_list(1, 1, 1), "env": {"KERAS_BACKEND": backend}}
        totals = np.sum(cluster.run(bytes_on_the_wire, timeout=300, **options).values, 0)
    for ours, unsharded in totals:
        assert ours == pytest.approx(unsharded, rel=0.03)


def root_saves(save):
    """Returns what rank 0 printed."""
    with redirect_stderr(io.StringIO()) as printed:
        if rank == 0:
            save()
    return hvd.broadcast_object(printed.getvalue())


def loss_scaled_lamb():
    return scaled(lamb())


@case_on_torch(make=[adam, loss_scaled_lamb])
def test_saving_on_one_rank_is_whole_or_warns(make):
    model, expected = fit(net(sharded(make()))), alone(make())
    assert "without the state" in root_saves(lambda: model.save("part.keras"))
    loaded = keras.models.load_model("part.keras")
    assert_close(loaded.get_weights(), model.get_weights(), 0)
    assert loaded.optimizer.iterations.numpy() == 0
    for save in lambda: model.save_weights("part.weights.h5"), lambda: pickle.dumps(model):
        assert root_saves(save).count("without the state") == 1

    with hvd.gathered_state(model.optimizer):
        assert not root_saves(
            lambda: [model.save("all.keras"), model.save_weights("all.weights.h5")]
        )
        copied = pickle.loads(pickle.dumps(model))
    for loaded in keras.models.load_model("all.keras"), copied:
        assert type(loaded.optimizer) is type(make())
        assert_close(values(loaded.optimizer.variables), values(expected.optimizer.variables))
    assert "without the state" in root_saves(lambda: model.save("part.keras"))

    fit(expected, [*range(size)])
    assert_alike(fit(hvd.load_model("all.keras", sharded=True)), expected)
    resumed = net(sharded(make()), seed=5)
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights("all.weights.h5")
    assert_alike(fit(resumed), expected)


@case_on_torch(make=[adam, loss_scaled_lamb])
def test_the_whole_state_loads_at_another_size(make):
    model, expected = fit(net(sharded(make()))), alone(make())
    smaller = net(sharded(make(), process_set=ends))
    smaller.set_weights(model.get_weights())
    smaller.optimizer.build(smaller.trainable_variables)
    with hvd.gathered_state(model.optimizer) as state:
        smaller.optimizer.set_weights(state)
    with pytest.raises(ValueError, match="whole state"):
        smaller.optimizer.set_weights(values(model.optimizer.variables))
    if ends.included():
        assert_alike(fit(smaller), fit(expected, ends.ranks), ends)


@case_on_torch
def test_a_checkpoint_of_rank_0_resumes_from_the_root_alone():
    path, root = "best.keras", size - 1
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    callbacks += [hvd.callbacks.GatherStateCallback()]
    callbacks += [keras.callbacks.ModelCheckpoint(path)] if rank == 0 else []
    fit(net(sharded(adam()), seed=rank), callbacks=callbacks)
    hvd.allreduce(0.0)
    model = hvd.load_model(path, sharded=True) if rank == root else net(sharded(adam()), seed=9)
    fit(model, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(root)])
    assert_alike(model, alone(adam(), epochs=2))


@case_on_torch
def test_the_broadcast_covers_slots_that_copy_the_weights():
    if not (cls := getattr(keras.optimizers, "ScheduleFreeAdamW", None)):
        pytest.skip("this Keras lacks it")
    model, expected = net(sharded(cls(0.05, epsilon=1e-3)), seed=rank), net(cls(0.05, epsilon=1e-3))
    expected.optimizer.build(expected.trainable_variables)
    for _ in range(2):  # The second time, the state is in shares.
        fit(model, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        assert_alike(model, fit(expected, [*range(size)]))


@table.case
def test_a_first_step_from_different_weights_is_refused():
    variable = keras.Variable([float(rank)] * 4)
    with pytest.raises(hvd.HorovodInternalError, match="same weights"):
        step(sharded(adam()), [np.ones(4, "f4")], [variable])
    assert_array_equal(variable.numpy(), rank)


@table.case
def test_a_fit_from_different_weights_is_refused():
    """On TensorFlow its traced step builds the model. On JAX that step sees no values."""
    keras.utils.set_random_seed(rank)
    model = keras.Sequential([keras.layers.Dense(3)])
    model.compile(sharded(adam()), "mse")
    with pytest.raises(hvd.HorovodInternalError, match="same weights"):
        fit(model)
    assert model.optimizer.iterations.numpy() == 0


@table.case(layouts=[ON_TORCH, ON_JAX])
def test_a_stateless_step_from_different_weights_is_refused():
    variable, optimizer = keras.Variable([0.0] * 4), sharded(keras.optimizers.SGD())
    optimizer.build([variable])
    state, weights = [it.value for it in optimizer.variables], [variable + rank]
    with pytest.raises(hvd.HorovodInternalError, match="same weights"):
        optimizer.stateless_apply(state, weights, weights)


@table.case(layouts=[ON_JAX])
def test_a_jitted_step_warns_of_different_variables():
    """The program may have broadcast the values that it passes."""
    import jax

    variable, optimizer = keras.Variable([float(rank)] * 4), sharded(keras.optimizers.SGD(1.0))
    optimizer.build([variable])
    state, ones = [it.value for it in optimizer.variables], [keras.ops.ones(4)]
    with redirect_stderr(io.StringIO()) as printed:
        (weight,), _ = jax.jit(optimizer.stateless_apply)(state, ones, ones)
    assert_array_equal(weight, 0)
    assert ("same weights" in printed.getvalue()) == (rank == 0)


@case_on_torch
def test_a_first_step_from_different_slots_is_refused():
    class Anchored(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.momentums[0].assign(variables[0])

    variable, optimizer = keras.Variable([float(rank)] * 4), sharded(Anchored(momentum=0.5))
    optimizer.build([variable])
    variable.assign(hvd.broadcast(variable.numpy(), 0))
    with pytest.raises(hvd.HorovodInternalError, match="optimizer state"):
        step(optimizer, [np.ones(4, "f4")], [variable])


@case_on_torch
def test_the_guard_sees_different_learning_rates():
    """The weights can't show them, as all ranks gather the same."""
    variable = keras.Variable([0.0] * 11)
    optimizer = sharded(keras.optimizers.SGD(0.5 if rank == 1 else 1.0))
    with (
        mock.patch.dict(os.environ, HVD_GUARDS="error"),
        pytest.raises(Exception, match="replicas differ in .*learning_rate"),
    ):
        for _ in range(4):
            step(optimizer, [np.ones(11, "f4")], [variable])


@case_on_torch(name=["SGD", "Lamb"])
def test_variables_of_several_dtypes(name):
    def train(optimizer, factor):
        variables = [keras.Variable(np.ones(5), dtype=it) for it in ("bfloat16", "float32") * 2]
        for _ in range(2):
            gradients = [keras.ops.cast(np.arange(5) * factor, it.dtype) for it in variables]
            step(optimizer, gradients, variables)
        return [it.astype("f4") for it in values(variables)]

    def make():
        return keras.optimizers.SGD(0.25, momentum=0.5) if name == "SGD" else lamb()

    optimizer = sharded(make(), op=hvd.Sum)
    assert_close(train(optimizer, rank), train(plain := make(), sum(range(size))))
    with hvd.gathered_state(optimizer) as state:
        optimizer.set_weights(state)
    with hvd.gathered_state(optimizer) as state:
        assert [it.tobytes() for it in state] == [it.tobytes() for it in values(plain.variables)]


@pytest.mark.extended
@table.case(layouts=[ON_TORCH])
def test_torch_compile():
    import torch

    with mock.patch("torch.compile", functools.partial(torch.compile, backend="eager")):
        assert_alike(fit(net(sharded(adam()), jit_compile=True)), alone(adam()))


@pytest.mark.extended
@table.case(layouts=[ON_TENSORFLOW])
def test_a_model_that_its_first_traced_step_builds_can_be_exported():
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(3)])
    model.compile(sharded(adam()), "mse")
    fit(model)
    assert_same_bits(model.get_weights())
    model.export(f"exported{rank}", verbose=False)
    sample, loaded = np.ones((1, 2), "i4"), tf.saved_model.load(f"exported{rank}")
    assert_allclose(loaded.serve(sample), model(sample), 1e-6)


@case_on_torch
def test_momentum_correction():
    def train(how, optimizer):
        schedule = hvd.callbacks.LearningRateScheduleCallback(0.02, lambda epoch: 2**epoch)
        return how(optimizer, epochs=2, callbacks=[schedule])

    model = train(lambda it, **k: fit(net(it), **k), sharded(keras.optimizers.SGD(momentum=0.5)))
    assert_alike(model, train(alone, keras.optimizers.SGD(momentum=0.5)))


@case_on_torch
def test_what_cannot_be_sharded_is_refused():
    class Together(keras.optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            return super().apply([it / len(grads) for it in grads], trainable_variables)

    class Summing(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.total = self.add_variable((), name="total")

    with pytest.raises(ValueError, match=r"apply\(\) of its own"):
        sharded(Together())
    with pytest.raises(ValueError, match="total is in no list"):
        descend(sharded(Summing()), own)
    for make in lambda: scaled(adam()), lambda: adam(loss_scale_factor=2.0):
        with pytest.raises(ValueError, match="loss scaling"):
            descend(sharded(make(), compression=hvd.Compression.fp16), own)
    variable = keras.Variable([0.0] * 4)
    with pytest.raises(Exception, match="[Ss]hape"):
        step(sharded(adam()), [np.ones(3, "f4")], [variable])
    variable.overwrite_with_gradient = True
    with pytest.raises(ValueError, match="float8"):
        sharded(adam()).build([variable])


@case_on_torch
def test_what_would_save_or_mix_up_shares_is_refused():
    model = net(sharded(adam()))
    model.optimizer.build(model.trainable_variables)
    for save in lambda: model.save(f"{rank}.h5"), model.get_state_tree:
        with pytest.raises(ValueError, match="only a share"):
            save()
    model.save(f"{rank}.h5", include_optimizer=False)
    with pytest.raises(Exception, match="mismatched"):
        hvd.broadcast(model.optimizer.variables[2], 0)
    broadcast = [hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=model.weights)]
    with pytest.raises(ValueError, match="local to the optimizer"):
        fit(model, callbacks=broadcast)
    with pytest.raises(hvd.HorovodInternalError, match="only some ranks"):
        fit(net(hvd.DistributedOptimizer(adam(), sharded=rank == 0)), callbacks=broadcast)


@case_on_torch(make=[adam, lamb])
def test_gradients_for_different_variables_are_refused(make):
    variables, optimizer = (
        [keras.Variable([0.0] * 4, name="w") for _ in range(size)],
        sharded(make()),
    )
    optimizer.build(variables)
    with pytest.raises(Exception, match="different variables"):
        step(optimizer, [np.ones(4, "f4")], [variables[rank]])
    assert not np.any(values(variables))


@table.case(layouts=[ON_TENSORFLOW, TWO[0]], name=["SGD", "Lamb"])
def test_a_tf_function_with_tensorflows_variables_and_a_distributed_tape(name):
    import tensorflow as tf

    import horovod.tensorflow as hvd_tf

    def train(optimizer, factor, wrap=lambda tape: tape):
        def once():
            with tf.GradientTape() as tape:
                loss = factor * tf.reduce_sum(tf.gather(weight, [0, 3]) ** 2)
            optimizer.apply_gradients([(wrap(tape).gradient(loss, weight), weight)])

        weight = tf.Variable([1.0, 2.0, 3.0, 4.0])
        tf.function(lambda: [once(), once()].clear(), autograph=False)()
        return [weight.numpy()]

    cls = getattr(keras.optimizers, name)
    expected = train(cls(0.1), sum(range(size)))
    for wrap in lambda tape: tape, lambda tape: hvd_tf.DistributedGradientTape(tape, op=hvd.Sum):
        optimizer = hvd_tf.DistributedOptimizer(cls(0.1), op=hvd.Sum, sharded=True)
        assert_close(train(optimizer, rank, wrap), expected)


@table.case(layouts=[ON_TENSORFLOW])
def test_what_tensorflow_refuses():
    import tensorflow as tf
    import tf_keras

    import horovod.tensorflow as hvd_tf

    for optimizer in tf_keras.optimizers.Adam(), tf.compat.v1.train.AdamOptimizer():
        with pytest.raises(ValueError, match="needs an optimizer of Keras 3"):
            hvd_tf.DistributedOptimizer(optimizer, sharded=True)
    model = net(sharded(adam()))
    model.optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match="only a share"):
        tf.train.Checkpoint(optimizer=model.optimizer).save(f"checkpoint{rank}")
    with pytest.raises(tf.errors.FailedPreconditionError):
        hvd_tf.broadcast_variables(model.optimizer.variables, 0)
    unbuilt = keras.Sequential([keras.layers.Dense(1)])
    unbuilt.compile(sharded(adam()), "mse")
    with pytest.raises(ValueError, match="must be built"):
        fit(unbuilt, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])


@case_on_torch(make=[adam, loss_scaled_lamb])
def test_a_state_goes_back_to_its_commit(make):
    """Rank 1 begins with another optimizer, which sync() rebuilds."""
    model = net(sharded(adam(amsgrad=True) if rank == 1 else make()), seed=rank)
    state = hvd.elastic.KerasState(model)
    state.sync()
    fit(model)
    state.commit()
    fit(model)
    # Only rank 1 gets to the end of the next commit.
    state._stage_shares(is_commit=True)
    if rank == 1:
        state.save()
    state.restore()
    state.sync()
    assert_alike(fit(model), alone(make(), epochs=2))


@case_on_torch
def test_a_rebuilt_optimizer_keeps_its_commits():
    """The ranks that are a step ahead of rank 0 have other settings, if a callback sets those."""
    state = hvd.elastic.KerasState(model := net(sharded(adam())))
    state.sync()
    fit(model)
    state.commit()
    fit(model)
    if rank:
        model.optimizer.beta_1 = 0.5
    state.restore()
    state.sync()
    assert_alike(fit(model), alone(adam(), epochs=2))


@case_on_torch
def test_a_restore_drops_the_gathered_state():
    state = hvd.elastic.KerasState(model := net(sharded(adam())))
    fit(model, callbacks=[hvd.callbacks.GatherStateCallback()])
    state.restore()
    model.optimizer.iterations.assign(STEPS)  # As compiled steps would, which run no Python.
    assert "without the state" in root_saves(lambda: model.save("part.keras"))


@case_on_torch
def test_a_commit_keeps_nans_out():
    model = net(sharded(adam()))
    state, good = hvd.elastic.KerasState(model), model.get_weights()
    step(model.optimizer, [it * (np.nan if rank else 1) for it in good], model.trainable_variables)
    state.commit()
    state.restore()
    assert_alike(fit(model), alone(adam()))


@case_on_torch
def test_what_a_state_refuses():
    model = net(hvd.DistributedOptimizer(adam()))
    state = hvd.elastic.KerasState(model)
    model.compile(sharded(adam()), "mse")
    with pytest.raises(ValueError, match="before making the state"):
        state.commit()
    if size == 3:
        with pytest.raises(ValueError, match="process set"):
            hvd.elastic.KerasState(net(sharded(adam(), process_set=ends)))
