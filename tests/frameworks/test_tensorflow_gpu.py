"""horovod.tensorflow on a GPU: the pluggable device of tests/fakes/tensorflow, on the fake driver.

The device's kernels run late, so a collective that is not ordered with them finds or leaves wrong
data.
"""

import contextlib
import ctypes
import importlib.util
import io
import logging
import os
import re
import runpy
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness import CaseTable, abi, run
from harness.cases import Layout

pytestmark = [
    pytest.mark.checkout,
    pytest.mark.skipif(not abi.FAKE_NVIDIA.exists(), reason="needs nvcc, for the fake driver"),
]
LIBRARY = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"
RUNNERS = {"eager": lambda function: function, "traced": lambda function: tf.function(function)}


@pytest.fixture(scope="module", autouse=True)
def device_library(checkout, tmp_path_factory):
    package = Path(importlib.util.find_spec("tensorflow").origin).parent
    cuda = Path(shutil.which("nvcc")).resolve().parents[1]
    path = tmp_path_factory.mktemp("tensorflow") / "device.so"
    sources = (checkout / "tests/fakes/tensorflow").glob("*.cc")
    headers = [f"-I{folder}" for folder in (checkout, package / "include", cuda / "include")]
    libraries = [f"-L{package}", "-l:libtensorflow_framework.so.2"]
    libraries += [f"-L{abi.FAKE_NVIDIA.parent}", "-l:libcuda.so.1"]
    compiler = ["g++", "-std=c++20", "-shared", "-fPIC", "-o", path]
    subprocess.run([*compiler, *headers, *sources, *libraries], check=True)
    with mock.patch.dict(os.environ, {LIBRARY: str(path)}):
        yield


def pose_as_cuda():
    """TensorFlow lets only its own CUDA device report a compute capability."""
    global tf, device
    import tensorflow as tf

    device = ctypes.CDLL(os.environ[LIBRARY])
    device.fake_bytes_to_or_from_host.restype = ctypes.c_int64
    if capability := os.environ.get("CAPABILITY", "90"):
        details = {"compute_capability": tuple(map(int, capability))}
        tf.config.experimental.get_device_details = lambda _: details


def setup():
    global hvd, rank, size, log
    pose_as_cuda()
    tf.get_logger().addHandler(logging.StreamHandler(log := io.StringIO()))
    import horovod.tensorflow as hvd

    hvd.init(process_sets="dynamic")
    rank, size = hvd.rank(), hvd.size()
    # Rank 0 has CUDA's second GPU, which TensorFlow then calls GPU:0.
    if not os.environ.get("SEES_ALL_GPUS"):
        tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[1 - rank % 2], "GPU")


def layout(name, hosts="localhost:2", extended=True, **env):
    return Layout(name, hosts, env, (pytest.mark.extended,) if extended else ())


table = CaseTable(
    layout("one-host", extended=False),
    layout("two-hosts", "localhost:2,127.0.0.1:1", HVD_GPU_CHUNK_BYTES=1 << 14),
    layout("pinned", HVD_GPU_ROUTE="pinned"),
    setup=setup,
    env=abi.ON_FAKE_NVIDIA | {"KERAS_BACKEND": "tensorflow"},
)
THROUGH_THE_HOST = [
    layout("not-cuda", extended=False, CAPABILITY="", REASON="not CUDA"),
    layout("forced", HVD_TENSORFLOW_THROUGH_HOST=1),
    layout("old-gpu", CAPABILITY="70", REASON="compute capability"),
    layout("old-driver", HVD_FAKE_GPU="old-driver", REASON="driver is older"),
    layout("no-library", HVD_CUDA_LIBRARY="/nonexistent", REASON="no CUDA library"),
]
SEVERAL_GPUS = [layout("several-gpus", SEES_ALL_GPUS=1, REASON="several GPUs")]


def host_traffic():
    return device.fake_bytes_to_or_from_host()


@contextlib.contextmanager
def slow_kernels():
    device.fake_set_kernel_milliseconds(20)
    try:
        yield
    finally:
        device.fake_set_kernel_milliseconds(0)


def on_gpu(array):
    with tf.device("GPU:0"):
        return tf.identity(array)


def sum_of(tensor, **settings):
    return hvd.allreduce(tensor, op=hvd.Sum, **settings)


def data_of(member, rows=7):
    return np.random.default_rng(member).integers(-99, 99, (rows, 500)).astype(np.float32)


def alltoall(x):
    """Each rank sends `rank` rows to every rank."""
    output, received = hvd.alltoall(x, [rank] * size)
    with tf.device("CPU:0"):
        tf.debugging.assert_equal(received, list(range(size)))
    return output


# A collective, what one process makes of all inputs, and whether the inputs' rows may differ.
COLLECTIVES = {
    "allreduce": (sum_of, sum, False),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda xs: xs[1], False),
    "allgather": (lambda x: hvd.allgather(x), np.concatenate, True),
    "alltoall": (
        alltoall,
        lambda xs: np.concatenate([x[rank * i : (rank + 1) * i] for i, x in enumerate(xs)]),
        True,
    ),
    "reducescatter": (
        lambda x: hvd.reducescatter(x, op=hvd.Sum),
        lambda xs: np.array_split(sum(xs), size)[rank],
        False,
    ),
}


def traffic_of_a_checked_collective(runner, case):
    """Runs the collective between two kernels, and returns the bytes that TensorFlow copied."""
    collective, reference, uneven = case
    inputs = [data_of(member, 7 + member * uneven) for member in range(size)]
    step = runner(lambda x, factor: collective(x * factor) * factor)
    # The first call opens the route, which takes so long that no kernel would still be running.
    for number in (2, 3):
        x, factor = on_gpu(inputs[rank]), on_gpu(np.float32(number))
        before = host_traffic()
        with slow_kernels():
            result = step(x, factor)
        traffic = host_traffic() - before
        assert_array_equal(result, reference(inputs) * number**2)
    return traffic


@table.case(runner=RUNNERS, case=COLLECTIVES)
def test_collectives_stay_on_the_device(runner, case):
    # In eager mode TensorFlow takes an alltoall's splits to the GPU and back.
    assert traffic_of_a_checked_collective(runner, case) <= (
        32 * size if case[0] is alltoall else 0
    )


@table.case(layouts=[table.layouts[0], table.layouts[2]], runner=RUNNERS)
def test_adasum(runner):
    """Of equal tensors, so the result does not depend on whether a host averages first."""
    step = runner(lambda x: hvd.allreduce(x + x, op=hvd.Adasum) + x)
    for data in map(data_of, range(2)):
        with slow_kernels():
            assert_allclose(step(on_gpu(data)), 3 * data, rtol=1e-5)


@table.case(layouts=THROUGH_THE_HOST + SEVERAL_GPUS, runner=RUNNERS, case=COLLECTIVES)
def test_where_that_cannot_work_they_pass_through_the_host(runner, case):
    assert traffic_of_a_checked_collective(runner, case) >= data_of(rank).nbytes


@table.case(layouts=[*table.layouts, *THROUGH_THE_HOST, *SEVERAL_GPUS])
def test_hvd_says_once_why_it_cannot_use_the_gpu():
    assert [sum_of(on_gpu(1.0)) for _ in range(2)] == [size] * 2
    reasons = re.findall("pass through host memory, because (.*)", log.getvalue())
    expected = os.environ.get("REASON")
    assert [expected in reason for reason in reasons] == [True] if expected else not reasons


@table.case(case=COLLECTIVES)
def test_an_output_may_get_memory_that_a_queued_kernel_still_reads(case):
    collective, reference, _ = case
    inputs = [data_of(member) for member in range(size)]
    x, doomed = on_gpu(inputs[rank]), on_gpu(np.ones_like(reference(inputs)))
    neighbours = [doomed + doomed for _ in range(8)]
    with slow_kernels():
        squares = [each * each for each in neighbours]
    neighbours.clear()
    assert_array_equal(collective(x), reference(inputs))
    assert_array_equal(squares, 4)


@table.case
def test_a_result_outlives_the_kernels_that_were_queued_to_read_it():
    inputs = [on_gpu(data_of(rank) + step) for step in range(4)]

    @tf.function
    def square_all(inputs):
        return [(lambda y: y * y)(hvd.allgather(x, name=str(i))) for i, x in enumerate(inputs)]

    with slow_kernels():
        squares = square_all(inputs)
    whole = np.concatenate([data_of(member) for member in range(size)])
    assert_array_equal(squares, [(whole + step) ** 2 for step in range(4)])


@table.case
def test_ranks_may_run_a_graph_in_opposite_orders():
    @tf.function
    def step(x):
        order = range(12) if rank else reversed(range(12))
        calls = [sum_of, hvd.allgather]
        results = {i: calls[i % 2](x + float(i), name=f"node{i}") for i in order}
        return [results[i] for i in range(12)]

    for _ in range(4):
        results = [x.numpy().tolist() for x in step(on_gpu([0.0]))]
        assert results == [[i] * size if i % 2 else [i * size] for i in range(12)]


@table.case
def test_loops_and_conditionals():
    @tf.function
    def step(x):
        total = x
        for i in tf.range(10):
            total += sum_of(x)
            if i % 5 == 0:
                total += hvd.allgather(x * float(rank + 1))[-1]
        return total

    assert step(on_gpu([1.0])) == 1 + 10 * size + 2 * size


@table.case(runner=RUNNERS)
def test_a_group_may_mix_all_dtypes(runner):
    names = "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64"
    dtypes = [*map(tf.as_dtype, [*names.split(), "complex64", "complex128", "bool"])]
    inputs = [tf.constant(np.full(3, rank + 1).astype(x.as_numpy_dtype)) for x in dtypes]
    step = runner(lambda xs: (hvd.grouped_allreduce(xs, op=hvd.Sum), hvd.grouped_allgather(xs)))
    for dtype, total, gathered in zip(dtypes, *step(inputs), strict=True):
        parts = np.arange(1, size + 1)
        assert total.dtype == gathered.dtype == dtype
        assert_array_equal(total, np.full(3, parts.sum()).astype(dtype.as_numpy_dtype))
        assert_array_equal(gathered, parts.repeat(3).astype(dtype.as_numpy_dtype))


@table.case(runner=RUNNERS)
def test_int32_stays_in_host_memory_where_tensorflow_keeps_it(runner):
    step, x = runner(lambda x: hvd.allgather(sum_of(tf.shape(x)))), on_gpu(data_of(rank))
    before = host_traffic()
    assert step(x).numpy().tolist() == [7 * size, 500 * size] * size
    assert host_traffic() == before


@table.case(runner=RUNNERS, dtype=["int32", "int64"])
def test_indexed_slices(runner, dtype):
    step = runner(lambda x, rows: tf.convert_to_tensor(sum_of(tf.IndexedSlices(x, rows, shape))))
    shape, expected = tf.constant([size + 1, 500]), np.zeros((size + 1, 500))
    for member in range(size):
        expected[member : member + 2] += data_of(member, 2)
    rows = tf.constant([rank, rank + 1], dtype)
    assert_array_equal(step(on_gpu(data_of(rank, 2)), rows), expected)


@table.case(runner=RUNNERS, case=COLLECTIVES)
def test_empty_tensors(runner, case):
    collective, reference, _ = case
    empty = np.zeros((7, 0), np.float32)
    assert runner(collective)(on_gpu(empty)).shape == reference([empty] * size).shape


@table.case(runner=RUNNERS)
def test_a_rank_may_have_no_rows(runner):
    gathered = runner(lambda x: hvd.allgather(x))(on_gpu(data_of(rank, rank)))
    assert_array_equal(gathered, np.concatenate([data_of(each, each) for each in range(size)]))


@table.case(runner=RUNNERS)
def test_a_process_set(runner):
    ends = hvd.add_process_set({0, size - 1} if size > 2 else [1])
    if ends.included():
        step = runner(lambda x: hvd.reducescatter(x, op=hvd.Sum, process_set=ends))
        parts = np.array_split(sum(map(data_of, ends.ranks)), ends.size())
        assert_array_equal(step(on_gpu(data_of(rank))), parts[ends.rank()])
    hvd.remove_process_set(ends)


@table.case(runner=RUNNERS)
def test_wrong_calls_are_errors_and_the_job_goes_on(runner):
    mismatch, invalid = tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError
    for error, text, call in [
        (mismatch, "mismatched", lambda: sum_of(tf.ones(rank + 1))),
        (mismatch, "mismatched", lambda: hvd.allgather(tf.ones([1, rank + 1]))),
        (mismatch, "mismatched", lambda: hvd.allgather(tf.ones([1] * rank))),
        (mismatch, "at least one dimension", lambda: hvd.allgather(1.0)),
        (invalid, "splits", lambda: hvd.alltoall(tf.ones(1), [1] * size)),
    ]:
        with pytest.raises(error, match=text):
            runner(call)()
    assert sum_of(on_gpu(1.0)) == size


@table.case(runner=RUNNERS)
def test_guards_still_tell_variables_apart(runner):
    variable = tf.Variable(1.0, name=f"only_on{rank}")
    with pytest.raises(tf.errors.FailedPreconditionError, match="checksum"):
        runner(lambda: hvd.broadcast_variables([variable], 0) and None)()


@table.case(runner=RUNNERS)
def test_a_cpu_scope_keeps_a_collective_in_host_memory(runner):
    with tf.device("CPU:0"):
        before = host_traffic()
        assert_array_equal(runner(sum_of)(tf.ones(9)), size)
        assert host_traffic() == before


@table.case(runner=RUNNERS, case=COLLECTIVES)
def test_ranks_that_choose_different_memories_get_an_error(runner, case):
    def step(x):
        with tf.device("GPU:0" if rank else "CPU:0"):
            return case[0](x)

    advice = "HVD_TENSORFLOW_THROUGH_HOST" if rank else "mismatched"
    with pytest.raises(tf.errors.FailedPreconditionError, match=advice):
        runner(step)(on_gpu(data_of(rank)))
    assert sum_of(on_gpu(1.0)) == size


@table.case(layouts=[*table.layouts, *THROUGH_THE_HOST])
def test_a_v1_session_without_soft_placement():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session, tf.device("GPU:0"):
        x = tf.constant([[1.0]] * size)
        results = session.run([sum_of(x + x), hvd.alltoall(x)])
    assert_array_equal(results, [[[2 * size]] * size, [[1]] * size])


@table.case(layouts=SEVERAL_GPUS, runner=RUNNERS)
def test_a_rank_that_sees_several_gpus_may_use_them_all(runner):
    step = runner(lambda x: sum_of(x + x))
    for gpu in (rank, 1 - rank):
        with tf.device(f"GPU:{gpu}"):
            assert step(tf.constant(1.0)) == 4


@table.case(runner=RUNNERS)
def test_join_is_a_ranks_first_use_of_its_gpu(runner):
    hvd.shutdown()
    hvd.init(process_sets="dynamic")
    if rank == 1:
        assert_array_equal(runner(sum_of)(on_gpu(data_of(1))), data_of(1))
    assert runner(hvd.join)() == 1


@table.case
def test_xla_is_told_what_to_change():
    inner, x = tf.function(sum_of), on_gpu([3.0])
    inner(x)
    # XLA has no compiler for a pluggable device.
    with tf.device("CPU:0"), pytest.raises(tf.errors.OpError, match="reduce gradients outside"):
        tf.function(inner, jit_compile=True)(x)

    @tf.function
    def step(x):
        with tf.device("CPU:0"):
            square = tf.function(tf.square, jit_compile=True)(x)
        return sum_of(square)

    assert step(x) == 9 * size


@table.case(runner=RUNNERS, case=COLLECTIVES)
def test_gradients_are_those_of_the_route_through_the_host(runner, case):
    def gradient(place, x):
        with tf.device(place), tf.GradientTape() as tape:
            tape.watch(x)
            y = case[0](x)
            loss = y * y
        with tf.device(place):
            return tape.gradient(loss, x)

    x = on_gpu(data_of(rank))
    assert_allclose(runner(gradient)("GPU:0", x), runner(gradient)("CPU:0", x), rtol=1e-6)


@table.case(runner=RUNNERS)
def test_training_is_that_of_one_process_and_no_gradient_reaches_the_host(runner):
    from horovod.common.guards.guard import guards

    rate = on_gpu(np.float32(0.25))
    batch = [(data_of(member) / 99, data_of(member + size) / 99) for member in range(size)]
    x, y = map(on_gpu, batch[rank])
    weights = [tf.Variable(data_of(rank + each)) for each in (10, 20)]

    @runner
    def step():
        with tf.GradientTape() as tape:
            output = weights[0] * x + weights[1]
        # Of half the squared error, written so that it needs only the device's few kernels.
        gradients = hvd.DistributedGradientTape(tape).gradient(output, weights, output - y)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.assign_sub(rate * gradient)

    before = host_traffic()
    hvd.broadcast_variables(weights, 0)
    # The guards read weights on the host. Each new tape would turn them on again.
    with mock.patch.multiple(guards, are_on=False, prepare=mock.DEFAULT):
        for _ in range(3):
            step()
    assert host_traffic() - before < 100  # The scalars from which the guards are filled.

    xs, ys = np.stack(batch, axis=1)
    slope, offset = data_of(10), data_of(20)
    for _ in range(3):
        error = slope * xs + offset - ys
        slope, offset = slope - (error * xs).mean(0) / 4, offset - error.mean(0) / 4
    assert_allclose(weights, [slope, offset], atol=1e-4)


@table.case
@pytest.mark.extended
def test_keras_fits_as_one_process_does():
    import keras

    import horovod.keras

    def fit(x, wrap, normalization):
        dense = keras.layers.Dense(2, kernel_initializer="ones")
        model = keras.Sequential([keras.Input([500]), normalization(), dense])
        model.compile(wrap(keras.optimizers.SGD(1e-4, momentum=0.5)), "mse")
        model.fit(x, x[:, :2], len(x), epochs=3, verbose=0)
        return model.get_weights()

    whole = np.concatenate([data_of(member) for member in range(size)])
    alone = fit(whole, lambda optimizer: optimizer, keras.layers.BatchNormalization)
    together = fit(data_of(rank), horovod.keras.DistributedOptimizer, hvd.SyncBatchNormalization)
    for ours, theirs in zip(together, alone, strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@table.case(writer=["this version", "an earlier version"])
def test_a_saved_model_runs_and_has_gradients(writer):
    path = Path(__file__).parent / "stored/sums"
    if writer == "this version":
        module = tf.Module()
        sums = tf.function(lambda x, y: (sum_of(2 * x), sum_of(3 * y), sum_of(x), sum_of(y)))
        module.sums = sums.get_concrete_function(*[tf.TensorSpec([])] * 2)
        tf.saved_model.save(module, path := f"sums{rank}")
    loaded, inputs = tf.saved_model.load(str(path)), [on_gpu(1.0), on_gpu(10.0)]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        sums = loaded.sums(*inputs)
    assert_array_equal(sums, size * np.array([2, 30, 1, 10]))
    assert tape.gradient(sums, inputs) == [3 * size, 4 * size]


def v1_program_that_picks_its_gpu_in_the_session():
    pose_as_cuda()
    import horovod.tensorflow as hvd

    v1 = tf.compat.v1
    v1.disable_eager_execution()
    hvd.init()
    weight = v1.Variable(data_of(hvd.rank()))
    step = weight.assign(hvd.allreduce(weight + weight, op=hvd.Sum), read_value=False)
    config = v1.ConfigProto()
    config.gpu_options.visible_device_list = str(1 - hvd.rank())
    config.pluggable_device_options.visible_device_list = f"GPU:{1 - hvd.rank()}"
    with v1.Session(config=config) as session:
        session.run(weight.initializer)
        before = host_traffic()
        session.run(step)
        assert host_traffic() == before
        assert_array_equal(session.run(weight), 2 * (data_of(0) + data_of(1)))


@pytest.mark.extended
def test_a_v1_session_may_choose_the_gpu():
    run(v1_program_that_picks_its_gpu_in_the_session, env=abi.ON_FAKE_NVIDIA, timeout=300)


def gather_more_than_one_rank_can_hold():
    setup()
    held = [on_gpu(np.zeros(mib << 20, np.uint8)) for mib in (12, 30 * rank)]  # Of 65.
    with pytest.raises(tf.errors.OpError) as error:
        tf.function(hvd.allgather)(held[0])
    return error.typename, float(sum_of(on_gpu(1.0)))


@pytest.mark.extended  # TensorFlow waits 10 s for memory.
def test_a_rank_without_memory_for_a_result_fails_the_others_too():
    result = run(gather_more_than_one_rank_can_hold, env=abi.ON_FAKE_NVIDIA, timeout=300)
    assert result.values == [("FailedPreconditionError", 2), ("ResourceExhaustedError", 2)]


def train_while_a_peer_dies():
    setup()
    weight, ones = tf.Variable(np.zeros(5000, np.float32)), on_gpu(np.ones(5000, np.float32))
    step = tf.function(lambda: weight.assign_add(sum_of(ones * ones)))

    @hvd.elastic.run
    def train(state):
        while state.step < 8:
            if state.step == 5 and os.environ["HOROVOD_HOSTNAME"] == "localhost":
                os.kill(os.getpid(), signal.SIGKILL)
            before = host_traffic()
            step()
            assert host_traffic() == before
            state.step += 1
            if state.step % 2 == 0:
                state.commit()

    train(hvd.elastic.TensorFlowState([weight], step=0))
    return set(weight.numpy().tolist())


@pytest.mark.extended
def test_the_survivor_goes_on_from_the_last_commit():
    options = {"flags": ["--min-np", 1], "env": abi.ON_FAKE_NVIDIA, "timeout": 300}
    result = run(train_while_a_peer_dies, hosts="localhost:1,127.0.0.1:1", **options)
    assert result.values == [{4 * 2 + 4 * 1}]


def run_example(path):
    pose_as_cuda()
    runpy.run_path(path, run_name="__main__")


@pytest.mark.extended
def test_the_example_learns_the_digits(checkout):
    env = abi.ON_FAKE_NVIDIA | {"KERAS_BACKEND": "tensorflow"}
    result = run(run_example, str(checkout / "examples/tensorflow_digits.py"), env=env, timeout=600)
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", result.stdout)[1]) >= 95
    assert "through host memory" not in result.stderr
