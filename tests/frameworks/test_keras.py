"""horovod.keras, on each back end of Keras 3 and on Keras 2."""

import contextlib
import importlib
import os
import pickle
import warnings
import zipfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import CaseTable, Layout
from horovod.common.arrays import Collective
from horovod.common.constants import JOIN


def setup():
    global keras, hvd, rank
    # hvd before Keras, as sorted imports have it, and without TF_USE_LEGACY_KERAS.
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


# int8 acts only between hosts, and only on tensors as large as that of the test for it.
TWO_HOSTS, INT8 = "localhost:1,127.0.0.1:1", {"HVD_COMPRESSION": "int8"}
HAS_KERAS_3 = metadata.version("keras").startswith("3.")
ON_3 = [pytest.mark.skipif(not HAS_KERAS_3, reason="TensorFlow has Keras 2 before 2.16")]
ON_TENSORFLOW, ON_TORCH, ON_JAX = KERAS_3 = [
    Layout("tensorflow", TWO_HOSTS, {"KERAS_BACKEND": "tensorflow", **INT8}, ON_3),
    Layout("torch", TWO_HOSTS, {"KERAS_BACKEND": "torch", **INT8}, ON_3),
    Layout("jax", env={"KERAS_BACKEND": "jax"}, marks=ON_3),
]
PACKAGE_OF_2 = "tf_keras" if HAS_KERAS_3 else "keras"
KERAS_2 = Layout("keras2", env={"KERAS_BACKEND": "tensorflow", "KERAS_PACKAGE": PACKAGE_OF_2})
table = CaseTable(*KERAS_3, KERAS_2, setup=setup_for_backend)


def case_on(*chosen, layouts=table.layouts, **axes):
    """A case for the chosen layouts, and with --extended for the rest of `layouts` too.

    On PyTorch, fit() compiles nothing, so that is the cheapest place to test shared code.
    """

    def add(function):
        rest = table.case(function, layouts=[x for x in layouts if x not in chosen], **axes)
        globals()[f"{function.__name__}_elsewhere"] = pytest.mark.extended(rest)
        return table.case(function, layouts=chosen, **axes)

    return add


def is_keras_2():
    return keras.__version__.startswith("2.")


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


def ones(*shape):
    return (importlib.import_module("tensorflow") if is_keras_2() else keras.ops).ones(shape)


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


@case_on(ON_TORCH, ON_TENSORFLOW)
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


@table.case
def test_backward_passes_are_summed():
    five_passes(average=False)


@case_on(ON_TORCH)
def test_backward_passes_may_be_averaged():
    five_passes(average=True)


def five_passes(average):
    optimizer = sgd(backward_passes_per_step=2, average_aggregated_gradients=average)
    model = line(optimizer, loss=product)
    # The broadcast comes between two passes, and must leave each rank's sum alone.
    fit(model, steps=5, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert weight(model) == (-4 if average else -8)
    assert hvd.allreduce(optimizer.iterations, op=hvd.Max) == 5


@case_on(ON_TORCH, ON_TENSORFLOW)
def test_sum_with_compression_and_several_steps_per_call():
    optimizer = sgd(op=hvd.Sum, compression=hvd.Compression.fp16)
    model = line(optimizer, loss=product, steps_per_execution=2)
    fit(model, steps=4)
    assert weight(model) == -16


@table.case
def test_a_custom_compressor_sees_only_gradients():
    class Recording(hvd.Compression.none):
        @staticmethod
        def compress(tensor):
            shapes.append(tuple(tensor.shape))
            return tensor, None

    shapes, model = [], line(sgd(compression=Recording))
    model.optimizer.apply_gradients([(ones(1, 1), *model.weights)])
    assert (shapes, weight(model)) == ([(1, 1)], -1)


@case_on(ON_TORCH, KERAS_2)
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


@table.case
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    overflow_on_rank_1("by compile")


@case_on(ON_TORCH, wrapping=["inside", "outside"])
def test_the_loss_scale_may_be_inside_or_outside_the_wrapper(wrapping):
    overflow_on_rank_1(wrapping)


def overflow_on_rank_1(wrapping):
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


@case_on(ON_TORCH, layouts=KERAS_3, scaled=[False, True])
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


@case_on(ON_TORCH, layouts=KERAS_3)
def test_a_loaded_optimizer_can_sum_its_passes_again():
    fit(model := line(sgd(backward_passes_per_step=2), loss="mae"), [100] * 2)
    loaded = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="must equal"):
        hvd.DistributedOptimizer(loaded.optimizer, backward_passes_per_step=3)
    loaded.optimizer = hvd.DistributedOptimizer(loaded.optimizer, backward_passes_per_step=2)
    fit(loaded, [100] * 2)
    assert weight(loaded) == 4
    assert type(pickle.loads(pickle.dumps(loaded.optimizer))) is type(keras.optimizers.SGD())


@table.case(layouts=[ON_TENSORFLOW, ON_TORCH])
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


def normalizing_net(normalization):
    start = keras.initializers.Constant([[0.5, -1], [1, 0.25]])
    dense = keras.layers.Dense(2, "tanh", kernel_initializer=start)
    return keras.Sequential([keras.Input([2]), dense, normalization(), normalization()])


@table.case(layouts=[ON_TENSORFLOW, KERAS_2], traced=[False, True])
def test_a_gradient_penalty_through_sync_batch_normalization(traced):
    """Rank 0 builds another model first, so Keras numbers its layers differently."""
    import tensorflow as tf

    import horovod.tensorflow as hvd_tf

    def gradients(model, x, targets, wrap):
        with wrap(tf.GradientTape()) as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(model(x, training=True) * targets)
            loss += tf.reduce_sum(inner.gradient(loss, x) ** 2)
        return outer.gradient(loss, model.trainable_variables)

    x, targets = tf.constant(np.random.default_rng(0).normal(size=(2, 6, 2)), tf.float32)

    def exact_moments(x, axes, keepdims):  # An older TensorFlow's stop the mean's gradient.
        return tf.reduce_mean(x, axes, keepdims), tf.math.reduce_variance(x, axes, keepdims)

    with (
        mock.patch.object(tf.compat.v2.nn, "moments", exact_moments),
        mock.patch.object(tf.nn, "moments", exact_moments),
    ):
        whole = gradients(normalizing_net(keras.layers.BatchNormalization), x, targets, lambda t: t)
    if rank == 0:
        normalizing_net(hvd_tf.SyncBatchNormalization)
    model, own = normalizing_net(hvd_tf.SyncBatchNormalization), slice(3 * rank, 3 * rank + 3)
    ours = (tf.function(gradients, autograph=False) if traced else gradients)(
        model, x[own], targets[own], lambda tape: hvd_tf.DistributedGradientTape(tape, op=hvd.Sum)
    )
    for actual, expected in zip(ours, whole, strict=True):
        assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@table.case(layouts=[ON_TENSORFLOW, KERAS_2])
def test_normalizations_with_different_names_are_not_mixed():
    import tensorflow as tf

    import horovod.tensorflow as hvd_tf

    with pytest.raises(tf.errors.FailedPreconditionError):
        hvd_tf.SyncBatchNormalization(name=f"head_{rank}")(tf.ones([2, 1]), training=True)


@table.case(layouts=[ON_TENSORFLOW])
def test_a_model_that_an_earlier_version_saved():
    model = hvd.load_model(Path(__file__).parent / "stored/normalizing.keras")
    assert (model.optimizer.iterations.numpy(), model.layers[0].moving_mean.numpy()) == (2, 3)
    fit(model, steps=1)
    assert hvd.allgather_object(weight(model)) == [weight(model)] * 2
    assert (model.optimizer.iterations.numpy(), model.layers[0].moving_mean.numpy()) == (3, 1)


@table.case
def test_an_optimizer_refuses_gradients_for_different_variables():
    make = importlib.import_module("tensorflow") if is_keras_2() else keras
    variables = [make.Variable(0.0, name="w") for _ in range(2)]
    for passes in (1, 2):
        optimizer = sgd(backward_passes_per_step=passes)
        optimizer.build(variables)
        with pytest.raises(Exception, match="different variables"):
            for _ in range(passes):
                optimizer.apply_gradients([(ones(), variables[rank])])
    assert [x.numpy() for x in variables] == [0, 0]
    with contextlib.suppress(RuntimeError):  # JAX raises a callback's error once more.
        hvd.allreduce(0.0)


@table.case
def test_the_wrapper_keeps_what_was_set_on_the_optimizer():
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5

        def get_config(self):
            return {}

    plain = keras.optimizers.SGD(Halving())
    plain.steps = 3
    plain.iterations.assign(40)
    optimizer = hvd.DistributedOptimizer(plain)
    assert (optimizer.steps, optimizer.iterations.numpy()) == (3, 40)


@case_on(ON_TORCH, KERAS_2, suffix=["keras", "h5"])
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


@case_on(ON_TORCH, ON_JAX)
def test_callbacks_broadcast_state_and_average_metrics():
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.5, momentum=0.5))
    model = line(optimizer, start=rank, loss=product, metrics=[mean_target])
    best = hvd.callbacks.BestModelCheckpoint(monitor="mean_target", mode="min")
    best.filepath = f"best{rank}.{'keras' if HAS_KERAS_3 else 'h5'}"
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(1)]
    callbacks += [hvd.callbacks.MetricAverageCallback(), best]
    history = fit(model, steps=1, epochs=2, callbacks=callbacks).history
    assert weight(model) == -1.5
    assert history["mean_target"] == [2, 2]
    assert weight(keras.models.load_model(best.filepath, compile=False)) == 0


@case_on(ON_TORCH, KERAS_2)
def test_logs_are_averaged_by_key():
    """Only rank 0 validates, and only rank 1 has made another metric of the same class before."""

    class Output(keras.metrics.Mean):
        def update_state(self, target, output, sample_weight=None):
            super().update_state(output)

    def log_time(epoch, logs):
        logs["wait_time" if rank else "eval_time"] = 100

    keras.backend.clear_session()
    metrics = [Output(name=None) for _ in range(1 + rank)]
    model = line(sgd(0.0), start=1 + rank, metrics=metrics[-1:])
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=log_time)]
    callbacks += [hvd.callbacks.MetricAverageCallback()]
    validation = None if rank else (np.ones((1, 1)), np.full((1, 1), 4.0))
    history = fit(model, [0], validation_data=validation, callbacks=callbacks).history
    own = {"wait_time": 100, "output_1": 1.5} if rank else {"eval_time": 100, "output": 1.5}
    own |= {"loss": 2.5} if rank else {"loss": 2.5, "val_loss": 9, "val_output": 1}
    assert {key: value for key, (value,) in history.items()} == pytest.approx(own)


@table.case
def test_logs_of_any_order_and_type():
    average = hvd.callbacks.MetricAverageCallback().on_epoch_end
    logs = [
        {"a": 1, "b": [1, 2], "c": "text", 7: True, "d": None, "ragged": [[1], []], "t_0": 1},
        {"t_1": 5, "d": 4.0, 7: 0.0, "c": 3, "b": np.array([3, 4], "float16"), "a": np.float32(2)},
    ][rank]
    expected = logs | {"a": 1.5, "b": [2, 3], 7: 0.5}
    average(0, logs)
    assert logs | {"b": logs["b"].tolist()} == expected

    average(0, logs := {"loss": 3} if rank else None)
    assert logs == ({"loss": 3} if rank else None)
    with pytest.raises(hvd.HorovodInternalError, match="'loss' can't be averaged"):
        average(0, {"loss": [1] * (1 + rank)})
    if rank == 0:
        average(0, logs := {"loss": 3})
        assert logs == {"loss": 3}
    Collective(JOIN).run(None)


@case_on(ON_TORCH, KERAS_2)
def test_the_broadcast_includes_the_learning_rate():
    model = line(sgd(1.0 + rank), loss=product)
    fit(model, [1, 1], callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert weight(model) == -2
    with pytest.raises(hvd.HorovodInternalError, match=r"passes per step: \[1, 2\]"):
        model = line(sgd(backward_passes_per_step=1 + rank))
        fit(model, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])


@case_on(ON_TORCH)
def test_a_survivor_broadcasts_again_with_a_newcomer():
    models = [line(sgd(0.0), start=rank + 1) for _ in range(2)]
    fit(models[0], [1], callbacks=[callback := hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    hvd.shutdown()
    hvd.init()
    if rank == 1:
        callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    fit(models[1], [1], callbacks=[callback])
    assert weight(models[1]) == 1


def rates_under(callback, epochs):
    """The rate that each step used. The gradient is 1, so the weight falls by the rate."""
    model, weights = line(sgd(0.5), loss=product), [0]

    class Recorder(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            weights.append(weight(self.model))

    history = fit(model, [1, 1], epochs=epochs, callbacks=[callback, Recorder()]).history
    rates = -np.diff(weights)
    assert_allclose(history["lr"], rates[1::2], rtol=1e-5)
    return rates


@case_on(ON_TORCH, KERAS_2)
def test_learning_rate_callbacks():
    warmup = hvd.callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=2)
    assert_allclose(rates_under(warmup, 3), [0.5, 0.6, 0.7, 0.8, 0.8, 0.8], rtol=1e-5)
    decay = hvd.callbacks.LearningRateScheduleCallback(0.8, 0.5, start_epoch=1, end_epoch=3)
    assert_allclose(rates_under(decay, 4)[::2], [0.5, 0.8, 0.4, 0.4], rtol=1e-5)


@case_on(ON_TORCH, ON_JAX)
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


@case_on(ON_TORCH, ON_JAX, KERAS_2)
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


def two_layers(optimizer, frozen=None):
    start = keras.initializers.Constant(1 + rank)
    layers = [keras.layers.Dense(1, use_bias=False, kernel_initializer=start) for _ in "ab"]
    if frozen is not None:
        layers[frozen].trainable = False
    model = keras.Sequential([keras.Input([1]), *layers])
    model.compile(hvd.DistributedOptimizer(optimizer), product)
    return model


def decaying(rate):
    return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(rate, 1, 0.5))


def loss_scaled(scale):
    inner = keras.optimizers.SGD(0.25)
    return keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=scale)


def legacy():
    return keras.optimizers.legacy if is_keras_2() else keras.optimizers


# Each makes the holder's model on rank 0, and a newcomer's on rank 1.
NEWCOMERS = {
    "rate": lambda: two_layers(keras.optimizers.Adam(0.25 + rank)),
    "schedule": lambda: two_layers(decaying(0.25 + rank)),
    "missing slots": lambda: two_layers(keras.optimizers.Adam(0.25, amsgrad=rank == 0)),
    "extra slots": lambda: two_layers(legacy().SGD(0.25, momentum=0.5 * rank)),
    "other class": lambda: two_layers([keras.optimizers.Adam, keras.optimizers.SGD][rank](0.25)),
    "frozen layer": lambda: two_layers(legacy().Adam(0.25), frozen=rank),
    "loss scale": lambda: two_layers(loss_scaled(4.0 + rank)),
}


@case_on(ON_TORCH, KERAS_2, make=NEWCOMERS)
def test_a_newcomer_takes_the_holders_optimizer_whatever_its_own(make):
    def step(model):
        """Without fit(), which would compile for longer than the rest of this test takes."""
        variables = model.trainable_variables
        gradients, optimizer = [ones(1, 1) for _ in variables], model.optimizer
        if keras.backend.backend() == "jax":  # Where Keras can scale the loss only statelessly.
            if not optimizer.built:
                optimizer.build(variables)
            before = [[x.value for x in each] for each in (optimizer.variables, variables)]
            after = optimizer.stateless_apply(before[0], gradients, before[1])
            for variable, value in zip(
                variables + optimizer.variables, sum(after, []), strict=True
            ):
                variable.assign(value)
        else:
            optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return [x.item() for x in model.get_weights()]

    model, alone = make(), make()
    optimizer, state = model.optimizer, hvd.elastic.KerasState(model)
    with mock.patch("horovod.common.gradients.Reduction.needed", False):
        if rank == 0:
            step(model)
        expected = hvd.broadcast_object([step(alone) for _ in range(3)][-1])
    state.sync()
    step(model)
    state.restore()
    assert [step(model), step(model)][-1] == pytest.approx(expected)
    assert float(getattr(optimizer, "loss_scale", 4)) == 4  # Keras 2 unscales outside step().
    assert model.optimizer is optimizer
    assert hasattr(getattr(optimizer, "inner_optimizer", optimizer), "register_local_var")


@case_on(ON_TORCH)
def test_a_newcomer_that_compiles_after_the_sync_gets_the_optimizers_state():
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=0.5))
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), layer])
    state = hvd.elastic.KerasState(model)
    if rank == 0:
        model.compile(optimizer, product)
        with mock.patch("horovod.common.gradients.Reduction.needed", False):
            fit(model, [1])
    state.sync()
    model.compile(optimizer, product)
    fit(model, [1], callbacks=[hvd.elastic.CommitStateCallback(state)])
    assert weight(model) == -1 - 1.5


@table.case
def test_a_rate_that_is_a_function_is_left_as_it_is():
    rates = [1.0 + rank]
    model = line(legacy().SGD(lambda: rates[0]), start=rank)
    hvd.elastic.KerasState(model).sync()
    rates[0] = 0.25
    model.optimizer.apply_gradients([(ones(1, 1), *model.weights)])
    assert weight(model) == -0.25


@table.case
def test_a_newcomer_with_another_model_is_refused():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1 + rank)])
    with pytest.raises(hvd.HorovodInternalError, match="rank 1 can't take.*kernel"):
        hvd.elastic.KerasState(model).sync()


@table.case(layouts=[ON_TENSORFLOW, KERAS_2])
def test_an_optimizer_is_not_rebuilt_behind_a_traced_step():
    import tensorflow as tf

    model = line(decaying(1.0 + rank))
    step = tf.function(lambda: model.optimizer.apply_gradients([(tf.ones([1, 1]), *model.weights)]))
    step.get_concrete_function()
    with pytest.raises(hvd.HorovodInternalError, match="tf.function uses it"):
        hvd.elastic.KerasState(model).sync()


@case_on(ON_TORCH, layouts=KERAS_3)
def test_elastic_state_covers_the_passes_of_a_step():
    """Under loss scaling each pass is reduced, so the ranks' sums must agree."""
    model = line(keras.optimizers.LossScaleOptimizer(sgd(backward_passes_per_step=2)), 0, product)
    state = hvd.elastic.KerasState(model)
    fit(model, [1])
    if rank == 1:
        state.restore()  # Like a newcomer, this rank has taken no pass.
    state.sync()
    fit(model, [1])
    assert weight(model) == -2


@table.case(layouts=[KERAS_2])
@mock.patch("horovod.tensorflow.kernels.is_elastic", lambda: True)
def test_the_passes_of_a_step_start_afresh_after_a_reset():
    model = line(sgd(backward_passes_per_step=2), loss=product)
    if rank == 0:  # Rank 1 plays a newcomer.
        fit(model, [100])
    hvd.shutdown()
    hvd.init()
    fit(model, steps=2)
    assert weight(model) == -4


@case_on(ON_TORCH, KERAS_2)
def test_callbacks_as_mix_ins():
    from horovod._keras import callbacks

    class Broadcast(callbacks.BroadcastGlobalVariablesCallbackImpl, keras.callbacks.Callback):
        def __init__(self, root_rank):
            super().__init__(keras.backend, root_rank, "")

    model = line(sgd(0.0), start=rank + 5)
    fit(model, callbacks=[Broadcast(1), callbacks.MetricAverageCallbackImpl(keras.backend)])
    assert weight(model) == 6
