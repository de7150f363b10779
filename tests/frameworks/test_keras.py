"""horovod.keras, on each back end of Keras 3 and on Keras 2."""

import importlib
import os
import pickle
import warnings
import zipfile
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import CaseTable, Layout


def setup():
    global keras, hvd, rank
    # In this order, and without TF_USE_LEGACY_KERAS, as a sorted block of imports would have it.
    import horovod.tensorflow.keras as hvd

    keras = importlib.import_module(os.environ.get("KERAS_PACKAGE", "keras"))
    warnings.simplefilter("ignore")
    hvd.init()
    rank = hvd.rank()


def setup_for_backend():
    global keras, hvd, rank
    if os.environ["KERAS_BACKEND"] == "tensorflow":
        return setup()
    import keras

    import horovod.keras as hvd

    hvd.init()
    rank = hvd.rank()


ON_TENSORFLOW, ON_TORCH, ON_JAX = KERAS_3 = [
    Layout(name, env={"KERAS_BACKEND": name}) for name in ("tensorflow", "torch", "jax")
]
KERAS_2 = Layout("keras2", env={"KERAS_BACKEND": "tensorflow", "KERAS_PACKAGE": "tf_keras"})
WITH_INT8 = [
    Layout(f"{x}-int8", "localhost:1,127.0.0.1:1", {"KERAS_BACKEND": x, "HVD_COMPRESSION": "int8"})
    for x in ("tensorflow", "torch")
]
table = CaseTable(*KERAS_3, KERAS_2, setup=setup_for_backend)


def is_keras_2():
    return keras.__name__ == "tf_keras"


def line(optimizer, start=0.0, loss="mse", dtype=None, **options):
    """y = w * x."""
    start = keras.initializers.Constant(start)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=start, dtype=dtype)
    model = keras.Sequential([keras.Input([1]), layer])
    model.compile(optimizer, loss, **options)
    return model


def fit(model, targets=None, steps=2, **options):
    """By default rank r's targets are 1 + 2r."""
    targets = np.array(targets or [1 + 2 * rank] * steps, np.float32)[:, None]
    return model.fit(np.ones_like(targets), targets, 1, verbose=0, shuffle=False, **options)


def weight(model):
    return model.get_weights()[0].item()


def product(target, output):
    """As a loss, makes the gradient the target."""
    return target * output


def mean_target(target, output):
    return target


def sgd(rate=1.0, **options):
    return hvd.DistributedOptimizer(keras.optimizers.SGD(rate), **options)


@table.case
def test_fit_averages_gradients():
    model = line(sgd(0.1))
    fit(model, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert weight(model) == pytest.approx(0.72, abs=1e-6)


@table.case
def test_the_wrapper_looks_like_the_optimizer():
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.25, beta_1=0.5))
    assert isinstance(optimizer, keras.optimizers.Adam)
    assert (type(optimizer).__name__, type(optimizer).__module__) == ("Adam", "horovod._keras")
    assert optimizer.get_config()["beta_1"] == 0.5
    assert len(optimizer.variables) == len(optimizer.variables()) > 0
    for bad in (optimizer, "adam"):
        with pytest.raises(ValueError):
            hvd.DistributedOptimizer(bad)
    with pytest.raises(ValueError, match="Average"):
        sgd(op=hvd.Adasum)


@table.case
def test_two_ranks_train_like_one_on_the_whole_batch():
    random = np.random.default_rng(0)
    tokens, targets = random.integers(0, 9, (4, 2, 4, 3)), random.normal(size=(4, 2, 4, 1))

    def train(optimizer, ranks, weights=None):
        layers = [keras.layers.Embedding(9, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([3], dtype="int32"), *layers])
        model.set_weights(weights or hvd.broadcast_object(model.get_weights()))
        start = model.get_weights()
        model.compile(optimizer, "mse")
        x, y = tokens[:, ranks].reshape(-1, 3), targets[:, ranks].reshape(-1, 1)
        model.fit(x, y, 4 * len(ranks), verbose=0, shuffle=False)
        return start, model.get_weights()

    def optimizer():
        return keras.optimizers.SGD(0.1, momentum=0.5, clipvalue=0.4)

    start, together = train(hvd.DistributedOptimizer(optimizer()), [rank])
    for ours, theirs in zip(together, train(optimizer(), [0, 1], start)[1], strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


@table.case(average=[False, True])
def test_backward_passes(average):
    optimizer = sgd(backward_passes_per_step=2, average_aggregated_gradients=average)
    model = line(optimizer, loss=product)
    # The broadcast comes between two passes, and must leave each rank's sum alone.
    fit(model, steps=5, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert weight(model) == (-4 if average else -8)
    assert hvd.allreduce(optimizer.iterations, op=hvd.Max) == 5


@table.case
def test_sum_with_compression_and_several_steps_per_call():
    optimizer = sgd(op=hvd.Sum, compression=hvd.Compression.fp16)
    model = line(optimizer, loss=product, steps_per_execution=2)
    fit(model, steps=4)
    assert weight(model) == -16


@table.case
def test_local_layers():
    start = keras.initializers.Ones()
    own, shared = (keras.layers.Dense(1, use_bias=False, kernel_initializer=start) for _ in "ab")
    with pytest.raises(ValueError, match="build the model"):
        hvd.PartialDistributedOptimizer(keras.optimizers.SGD(1.0), local_layers=own)
    model = keras.Sequential([keras.Input([1]), own, shared])
    optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(1.0), local_layers=own)
    model.compile(optimizer, "mse")
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=own.weights)
    fit(model, [0.5 - rank], callbacks=[broadcast])
    assert [x.item() for x in model.get_weights()] == [0.5 - rank, -1]


@table.case(wrapping=["inside", "outside", "by compile"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(wrapping):
    scaled, plain = keras.mixed_precision.LossScaleOptimizer, keras.optimizers.SGD(1.0)
    if wrapping == "by compile":
        keras.mixed_precision.set_global_policy("mixed_float16")
        model = line(sgd(op=hvd.Sum), loss=product, dtype="float32")
        keras.mixed_precision.set_global_policy("float32")
    elif wrapping == "inside":
        model = line(scaled(sgd(op=hvd.Sum)), loss=product)
    else:
        model = line(hvd.DistributedOptimizer(scaled(plain), op=hvd.Sum), loss=product)
    fit(model, [np.inf if rank else 1, 1 + rank])
    scale = model.optimizer.loss_scale if is_keras_2() else model.optimizer.dynamic_scale
    assert (weight(model), scale.numpy()) == (-3, 2**14)


@table.case(layouts=[ON_TENSORFLOW, KERAS_2], traced=[False, True])
def test_gradients_are_reduced_once_however_they_arrive(traced):
    import tensorflow as tf

    import horovod.tensorflow as hvd_tf

    def by_tape(optimizer, w, wrap=lambda tape: tape, change=lambda gradient: gradient):
        with tf.GradientTape() as tape:
            loss = (rank + 1) * w
        optimizer.apply_gradients([(change(wrap(tape).gradient(loss, w)), w)])

    def distributed(tape):
        return hvd_tf.DistributedGradientTape(tape, op=hvd.Sum)

    ways = [
        by_tape,
        lambda optimizer, w: by_tape(optimizer, w, distributed),
        lambda optimizer, w: by_tape(optimizer, w, change=tf.identity),
    ]
    classes = [keras.optimizers.SGD]
    if is_keras_2():
        classes.append(keras.optimizers.legacy.SGD)
        ways.append(lambda optimizer, w: [optimizer.minimize(lambda: (rank + 1) * w, [w])].clear())
    for cls in classes:
        for way in ways:
            w, optimizer = tf.Variable(0.0), hvd_tf.DistributedOptimizer(cls(1.0), op=hvd.Sum)
            step = tf.function(way, autograph=False) if traced else way
            step(optimizer, w), step(optimizer, w)
            assert w == -6, (cls, ways.index(way))
        w = tf.Variable(0.0)
        optimizer = hvd_tf.DistributedOptimizer(cls(1.0), op=hvd.Sum, backward_passes_per_step=2)
        step = tf.function(ways[1], autograph=False) if traced else ways[1]
        step(optimizer, w), step(optimizer, w)
        assert w == -6, cls


@table.case(layouts=[KERAS_2])
def test_gradients_from_the_optimizer_and_from_elsewhere_mix():
    import tensorflow as tf

    variables, optimizer = [tf.Variable(0.0) for _ in range(3)], sgd(op=hvd.Sum)
    a, b, c = variables
    optimizer.build(variables)
    with tf.GradientTape(persistent=True) as tape:
        loss = (rank + 1) * (a + b + c)
    for_a, for_c = (optimizer.compute_gradients(loss, [x], tape) for x in (a, c))
    optimizer.apply_gradients([*for_a, (tape.gradient(loss, b), b)])
    optimizer.apply_gradients(for_c)
    assert [x.numpy() for x in variables] == [-3] * 3


@table.case(layouts=[ON_TENSORFLOW, KERAS_2])
def test_a_tape_finds_local_layers_that_its_forward_pass_builds():
    import tensorflow as tf

    import horovod.tensorflow as hvd_tf

    layer = keras.layers.Dense(1)
    with hvd_tf.PartialDistributedGradientTape(tf.GradientTape(True), local_layers=layer) as tape:
        output = layer(tf.fill([1, 1], rank + 1.0))
    for source in [layer.kernel] if is_keras_2() else [layer.kernel, layer.kernel.value]:
        assert tape.gradient(output, source) == (rank + 1) / 2


@table.case(layouts=[KERAS_2])
def test_a_model_with_a_vocabulary():
    import horovod.tensorflow as hvd_tf

    lookup = keras.layers.IntegerLookup()
    lookup.adapt([1])
    table = keras.layers.Embedding(2, 1, keras.initializers.Constant(rank))
    model = keras.Sequential([keras.Input([1], dtype="int64"), lookup, table])
    model.compile(sgd(0.0), "mse")
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    for broadcast in (
        lambda: fit(model, callbacks=[callback]),
        lambda: hvd_tf.broadcast_variables(model.variables, 0),
        lambda: hvd.elastic.KerasState(model).sync(),
        lambda: hvd_tf.elastic.TensorFlowState(model.variables).sync(),
    ):
        table.set_weights([np.full((2, 1), rank)])
        broadcast()
        assert not table.get_weights()[0].any()


@table.case(layouts=[KERAS_2])
def test_legacy_optimizers_in_fit_and_in_a_v1_graph():
    import tensorflow as tf

    def train(**options):
        model = line(hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(0.1), **options), rank)
        if not tf.executing_eagerly():
            hvd.broadcast_global_variables(0)
        fit(model, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        return weight(model)

    assert train(backward_passes_per_step=2) == pytest.approx(0.7)
    with tf.Graph().as_default():
        assert train() == pytest.approx(0.72)
    with tf.Graph().as_default():
        assert train(backward_passes_per_step=2) == pytest.approx(0.8)


@table.case(layouts=[KERAS_2])
def test_a_legacy_optimizer_sums_passes_under_loss_scaling():
    inner = hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(1.0), backward_passes_per_step=2)
    model = line(keras.mixed_precision.LossScaleOptimizer(inner), loss=product)
    fit(model, steps=4)
    assert weight(model) == -8


@table.case(layouts=KERAS_3, scaled=[False, True])
def test_only_the_root_loads_a_model_that_was_saved_within_a_step(scaled):
    def build():
        optimizer = sgd(backward_passes_per_step=2)
        return line(
            keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer, 0, "mae"
        )

    fit(model := build(), [100] * 3)
    model.save(path := f"within{rank}.keras")
    resumed = hvd.load_model(path) if rank == 0 else build()
    fit(resumed, [100] * 3, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    # Without loss scaling each rank keeps its own passes, so rank 1's third is lost.
    assert weight(resumed) == (6 if scaled else 5.5)


@table.case(layouts=KERAS_3)
def test_a_loaded_optimizer_can_sum_its_passes_again():
    fit(model := line(sgd(backward_passes_per_step=2), loss="mae"), [100] * 2)
    loaded = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="must equal"):
        hvd.DistributedOptimizer(loaded.optimizer, backward_passes_per_step=3)
    loaded.optimizer = hvd.DistributedOptimizer(loaded.optimizer, backward_passes_per_step=2)
    fit(loaded, [100] * 2)
    assert weight(loaded) == 4
    assert type(pickle.loads(pickle.dumps(loaded.optimizer))) is type(keras.optimizers.SGD())


@table.case(layouts=WITH_INT8)
def test_int8_feeds_its_errors_back():
    """Beside a 1, int8 rounds each of these gradients to 0."""
    variable, optimizer = keras.Variable(np.zeros(2048, "float32")), sgd(1.0)
    gradient = np.where(np.arange(2048) % 256, 1e-3, 1).astype("float32")
    for _ in range(100):
        optimizer.apply([keras.ops.convert_to_tensor(gradient)], [variable])
    np.testing.assert_allclose(variable.numpy(), -100 * gradient, atol=0.02)


@table.case(layouts=[ON_TENSORFLOW])
def test_a_default_fit_works_where_keras_would_choose_xla():
    import tensorflow as tf

    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    with mock.patch("tensorflow.config.list_physical_devices", return_value=[gpu]):
        assert super(keras.Model, line("sgd"))._resolve_auto_jit_compile()  # Keras's own choice.
        models = [line(sgd(0.1)), line("sgd")]
    models[1].optimizer = sgd(0.1)  # Like a GAN's, an optimizer that compile() never saw.
    for model in models:
        fit(model)
        assert weight(model) == pytest.approx(0.72)
    with pytest.raises(tf.errors.UnimplementedError, match="jit_compile=False"):
        fit(line(sgd(), jit_compile=True))


@table.case(layouts=[ON_TENSORFLOW, KERAS_2])
def test_sync_batch_normalization():
    import horovod.tensorflow as hvd_tf

    whole = np.random.default_rng(0).normal(3, 2, (2, 4, 2, 2, 3)).astype(np.float32)
    layer = hvd_tf.SyncBatchNormalization(epsilon=1e-9, momentum=0.0)
    assert isinstance(layer, keras.layers.Layer)
    mean, deviation = whole.mean((0, 1, 2, 3)), whole.std((0, 1, 2, 3))
    assert_allclose(layer(whole[rank], training=True), (whole[rank] - mean) / deviation, atol=1e-4)
    assert_allclose(layer.moving_mean.numpy(), mean, atol=1e-4)
    with pytest.raises(ValueError, match="fused"):
        hvd_tf.SyncBatchNormalization(fused=True)
    keras.Sequential([keras.Input([2, 2, 3]), layer]).save(path := f"normalizing{rank}.keras")
    (loaded,) = hvd.load_model(path).layers
    assert type(loaded) is type(layer)
    assert_allclose(loaded.moving_mean.numpy(), mean, atol=1e-4)


@table.case(suffix=["keras", "h5"])
def test_saving_and_loading(suffix):
    model = line(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), loss="mean_squared_error")
    fit(model)
    path = f"model{rank}.{suffix}"
    model.save(path)
    with open(path, "rb") as file:
        saved = zipfile.ZipFile(file).read("config.json") if suffix == "keras" else file.read()
    assert b"horovod" not in saved
    assert type(keras.models.load_model(path).optimizer) is type(keras.optimizers.Adam())

    loaded = hvd.load_model(path)
    fit(model), fit(loaded)
    assert hvd.allgather_object(weight(loaded)) == [weight(loaded)] * 2
    assert weight(loaded) == weight(model)


@table.case
def test_callbacks_broadcast_state_and_average_metrics():
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.5, momentum=0.5))
    model = line(optimizer, start=rank, loss=product, metrics=[mean_target])
    best = hvd.callbacks.BestModelCheckpoint(monitor="mean_target", mode="min")
    best.filepath = f"best{rank}.keras"
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(1)]
    callbacks += [hvd.callbacks.MetricAverageCallback(), best]
    history = fit(model, steps=1, epochs=2, callbacks=callbacks).history
    assert weight(model) == -1.5
    assert history["mean_target"] == [2, 2]
    assert weight(keras.models.load_model(best.filepath, compile=False)) == 0


def rates_under(callback, epochs):
    """What each step really used, as its gradient is 1."""
    model, weights = line(sgd(0.5), loss=product), [0]

    class Recorder(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            weights.append(weight(self.model))

    history = fit(model, [1, 1], epochs=epochs, callbacks=[callback, Recorder()]).history
    rates = -np.diff(weights)
    assert_allclose(history["lr"], rates[1::2], rtol=1e-5)
    return rates


@table.case
def test_learning_rate_callbacks():
    warmup = hvd.callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=2)
    assert_allclose(rates_under(warmup, 3), [0.5, 0.6, 0.7, 0.8, 0.8, 0.8], rtol=1e-5)
    decay = hvd.callbacks.LearningRateScheduleCallback(0.8, 0.5, start_epoch=1, end_epoch=3)
    assert_allclose(rates_under(decay, 4)[::2], [0.5, 0.8, 0.4, 0.4], rtol=1e-5)


@table.case
def test_momentum_correction():
    model = line(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=0.5)), loss=product)
    schedule = hvd.callbacks.LearningRateScheduleCallback(1, lambda epoch: 4**epoch)
    fit(model, [1], epochs=2, callbacks=[schedule])
    assert weight(model) == -1 - (0.5 * 4 + 4)


@table.case
def test_collectives_on_values():
    assert hvd.allreduce(rank + 1.0) == 1.5
    assert hvd.allreduce(rank + 1, op=hvd.Sum) == 3
    assert_allclose(hvd.allgather([rank] * (rank + 1)), [0, 1, 1])
    assert hvd.broadcast(np.float32(rank), 1) == 1
    assert_allclose(hvd.reducescatter([2.0 * rank, 4.0 * rank]), [rank + 1])


@table.case
def test_elastic_callbacks_resume_in_the_middle_of_an_epoch():
    model = line(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=1e-9)), rank, product)
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    starts, failures = [], [(1, 2)]

    class Saboteur(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if failures and (state.epoch, batch) == failures[0]:
                raise hvd.HorovodInternalError(f"at {failures.pop()}")

    @hvd.elastic.run
    def train(state):
        starts.append((state.epoch, state.batch, round(weight(model))))
        callbacks = [
            Saboteur(),
            hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
        ]
        fit(model, [1] * 5, epochs=3 - state.epoch, callbacks=callbacks)

    train(state)
    assert starts == [(0, 0, 0), (1, 2, -7)]
    assert (state.epoch, weight(model)) == (3, pytest.approx(-15))
    with pytest.raises(ValueError, match="built"):
        hvd.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))


@table.case(layouts=KERAS_3)
def test_elastic_state_covers_the_passes_of_a_step():
    """Under loss scaling they are reduced one by one, so the ranks' sums must agree."""
    model = line(keras.optimizers.LossScaleOptimizer(sgd(backward_passes_per_step=2)), 0, product)
    state = hvd.elastic.KerasState(model)
    fit(model, [1])
    if rank == 1:
        state.restore()  # Now it is like a newcomer.
    state.sync()
    fit(model, [1])
    assert weight(model) == -2


@table.case(layouts=[KERAS_2])
@mock.patch("horovod.tensorflow.kernels.is_elastic", lambda: True)
def test_the_passes_of_a_step_start_afresh_after_a_reset():
    model = line(sgd(backward_passes_per_step=2), loss=product)
    if rank == 0:  # The other is a newcomer.
        fit(model, [100])
    hvd.shutdown()
    hvd.init()
    fit(model, steps=2)
    assert weight(model) == -4
