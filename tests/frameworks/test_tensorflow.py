"""What is particular to horovod.tensorflow. test_adapters.py has the plain collectives."""

import gc
import json
import os
import threading
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import CaseTable


def setup():
    global tf, v1, hvd, rank
    import tensorflow as tf

    import horovod.tensorflow as hvd

    v1 = tf.compat.v1
    # With one thread, a kernel that blocked would stop its whole graph.
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    hvd.init(process_sets="dynamic")
    rank = hvd.rank()


table = CaseTable(setup=setup)
RUNNERS = {"eager": lambda function: function, "traced": lambda function: tf.function(function)}


def sum_of(tensor, **settings):
    return hvd.allreduce(tensor, op=hvd.Sum, **settings)


def slices():
    """Rank 0 has rows 0 and 1 of three, and rank 1 has rows 1 and 2."""
    return tf.IndexedSlices(
        tf.fill([2, 1], 2.0 * (rank + 1)), [rank, rank + 1], tf.constant([3, 1])
    )


@table.case
def test_ranks_may_run_a_graph_in_opposite_orders():
    @tf.function
    def total():
        order = range(20) if rank else reversed(range(20))
        sums = {i: sum_of(tf.constant(float(i)), name=f"node{i}") for i in order}
        return tf.stack([sums[i] for i in range(20)])

    assert_allclose(total(), 2 * np.arange(20))


@table.case
def test_a_collective_runs_even_if_only_another_rank_uses_its_result():
    @tf.function
    def step(x):
        total = sum_of(x)
        return total if rank else x

    assert step(tf.constant(1.0)) == (2 if rank else 1)


@table.case
def test_namesakes_and_scopes():
    @tf.function
    def step(x):
        with tf.name_scope(f"only_on_{rank}"):
            unscoped = sum_of(x, name="shared", ignore_name_scope=True)
        return [unscoped, sum_of(x + 1, name="twice"), sum_of(x + 2, name="twice"), sum_of(x)]

    assert_allclose(step(tf.constant(1.0)), [2, 4, 6, 2])


@table.case
def test_loops_conditionals_and_nested_functions():
    inner = tf.function(lambda x: sum_of(x, name="inner"))

    @tf.function
    def step(x):
        total = inner(x) + inner(2 * x)
        for i in tf.range(30):
            total += sum_of(tf.cast(i, tf.float32))
            if i % 10 == 0:
                total += sum_of(x, name="sometimes")
        return total

    assert step(tf.constant(1.0)) == 6 + 2 * sum(range(30)) + 6


@table.case
def test_two_calls_of_a_function_do_not_share_a_name():
    # Nothing orders calls that read different variables, so each rank holds one of them back.
    inner = tf.function(lambda variable, zero: sum_of(variable + zero, name="inner"))
    variables = [tf.Variable(1.0), tf.Variable(10.0)]

    @tf.function
    def step():
        late = sum_of(sum_of(0.0, name="first"), name="second")
        return [inner(x, late if i == rank else tf.zeros(())) for i, x in enumerate(variables)]

    assert step() == [2, 20]


@table.case
def test_inputs_are_left_alone():
    @tf.function
    def step(x):
        own = x + 1
        return sum_of(own), own, x

    x = tf.ones(1000)
    assert [y[-1] for y in [*step(x), sum_of(x), x]] == [4, 2, 1, 2, 1]


@table.case
def test_tensors_of_another_device_pass_through_the_host():
    @tf.function
    def step():
        with tf.device("CPU:1"):
            return sum_of(tf.ones(2)) + 1

    assert_allclose(step(), [3, 3])


@table.case
def test_a_name_that_is_in_flight_is_refused():
    refusals = []

    def submit():
        try:
            sum_of(1.0, name="taken")
        except tf.errors.InvalidArgumentError as error:
            refusals.append(error.message)
            sum_of(1.0, name="refused")

    if rank == 0:
        threads = [threading.Thread(target=submit) for _ in range(2)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        assert ["taken" in message for message in refusals] == [True]
    else:
        sum_of(1.0, name="refused")
        sum_of(1.0, name="taken")


@table.case
def test_xla_is_told_what_to_change():
    with pytest.raises(tf.errors.UnimplementedError, match="reduce the gradients outside"):
        tf.function(sum_of, jit_compile=True)(tf.ones(1))
    assert tf.function(lambda x: sum_of(tf.function(tf.square, jit_compile=True)(x)))(3.0) == 18


@table.case
def test_xla_is_told_what_to_change_in_a_function_that_was_traced_before():
    inner = tf.function(sum_of)
    inner(tf.ones(1))
    with pytest.raises(tf.errors.OpError, match="reduce gradients outside"):
        tf.function(inner, jit_compile=True)(tf.ones(1))


@table.case(runner=RUNNERS)
def test_indexed_slices(runner):
    mean, total, dense = runner(
        lambda: [hvd.allreduce(slices()), *hvd.grouped_allreduce([slices(), 1.0], op=hvd.Sum)]
    )()
    assert mean.indices.numpy().tolist() == [0, 1, 1, 2]
    assert_allclose(tf.convert_to_tensor(mean), [[1], [3], [2]])
    assert_allclose(tf.convert_to_tensor(total), [[2], [6], [4]])
    assert dense == 2
    for settings in ({"op": hvd.Max}, {"prescale_factor": 2}):
        with pytest.raises(NotImplementedError):
            hvd.allreduce(slices(), **settings)


# Each rank's input has 2 + rank rows, or 3 where they must agree, and its loss is (rank + 1) * sum.
GRADIENTS = {
    "allreduce": (lambda x: sum_of(x, prescale_factor=2), [[6] * 3] * 2),
    "average": (lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16), [[1.5] * 3] * 2),
    "allgather": (
        lambda x: hvd.allgather(x[: 2 + rank]) * [1, 2, 3, 4, 5],
        [[1.5, 3, 0], [4.5, 6, 7.5]],
    ),
    "broadcast": (lambda x: hvd.broadcast(x, 1), [[0] * 3, [1.5] * 3]),
    "alltoall": (lambda x: hvd.alltoall(x, [1, 1 + rank])[0], [[1, 2, 0], [1, 2, 2]]),
    "reducescatter": (lambda x: hvd.reducescatter(x, op=hvd.Sum), [[2, 2, 4]] * 2),
    "scattered average": (lambda x: hvd.reducescatter(x, postscale_factor=3), [[3, 3, 6]] * 2),
    "group": (lambda x: hvd.grouped_allreduce([x, 2 * x], op=hvd.Sum)[1], [[6] * 3] * 2),
}


@table.case(runner=RUNNERS, case=GRADIENTS)
def test_gradients(runner, case):
    collective, expected = case

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = (rank + 1) * tf.reduce_sum(collective(x))
        return tape.gradient(loss, x)

    assert_allclose(runner(gradient)(tf.ones(3)), expected[rank])


@table.case(runner=RUNNERS)
def test_join(runner):
    step = runner(lambda: hvd.allreduce(tf.constant(2.0), name="uneven"))
    assert [step() for _ in range(1 + 2 * rank)] == [2, 1, 1][: 1 + 2 * rank]
    last = runner(hvd.join)()
    assert (last.dtype, last) == (tf.int32, 1)


@table.case
def test_join_keeps_its_place_in_a_function():
    totals = [tf.Variable(0.0), tf.Variable(0.0)]

    @tf.function
    def train(steps):
        for total in totals:
            for _ in tf.range(steps):
                total.assign_add(sum_of(1.0))
            hvd.join()

    train(tf.constant(2 + 3 * rank))
    assert totals == [2 * 2 + 3 * rank] * 2


@table.case(runner=RUNNERS)
def test_membership_ops(runner):
    second = hvd.add_process_set([1])
    number = second.process_set_id
    ops = [hvd.size_op, hvd.rank_op, hvd.local_size_op, hvd.local_rank_op]
    ops += [lambda: hvd.size_op(number), lambda: hvd.process_set_included_op(number)]
    assert runner(lambda: [op() for op in ops])() == [2, rank, 2, rank, 1, rank]
    hvd.remove_process_set(second)


@table.case(runner=RUNNERS)
def test_broadcast_variables(runner):
    variables = [tf.Variable([rank, 2.0]), tf.Variable(rank == 1), tf.Variable(rank, dtype="int64")]
    runner(lambda: hvd.broadcast_variables(variables, root_rank=1) and None)()
    assert [x.numpy().tolist() for x in variables] == [[1, 2], True, 1]
    with pytest.raises(RuntimeError, match="broadcast_variables"):
        hvd.broadcast_global_variables(0)


@table.case
def test_objects():
    assert hvd.broadcast_object({"a": 1} if rank else None, root_rank=1) == {"a": 1}
    assert hvd.broadcast_object_fn(name="again")(rank) == 0
    assert hvd.allgather_object([rank] * rank) == [[], [1]]


def tape_gradients(variables, wrap):
    """Rank r's gradient for the i-th of the first three is (i + 1) * (r + 1)."""
    with tf.GradientTape() as tape:
        loss = (rank + 1) * sum((i + 1) * x for i, x in enumerate(variables[:3]))
    return wrap(tape).gradient(loss, variables)


TAPES = {
    "plain": (lambda _: {}, 1.5),
    "sum": (lambda _: {"op": hvd.Sum}, 3),
    "fp16": (lambda _: {"compression": hvd.Compression.fp16}, 1.5),
    "predivided": (lambda _: {"gradient_predivide_factor": 4}, 1.5),
    "two groups": (lambda _: {"groups": 2}, 1.5),
    "listed groups": (lambda variables: {"groups": [variables[2:], variables[:1]]}, 1.5),
}


@table.case(runner=RUNNERS, case=TAPES)
def test_tape(runner, case):
    settings, factor = case
    variables = [tf.Variable(0.0) for _ in range(4)]

    def wrap(tape):
        return hvd.DistributedGradientTape(tape, **settings(variables))

    assert runner(lambda: tape_gradients(variables, wrap))() == [
        factor,
        2 * factor,
        3 * factor,
        None,
    ]


@table.case(scale=[True, False])
def test_local_sources(scale):
    shared, own = tf.Variable(0.0), tf.Variable(0.0)
    with tf.GradientTape() as tape:
        loss = (rank + 1) * (shared + own)
    tape = hvd.DistributedGradientTape(tape, scale_local_gradients=scale)
    tape.register_local_source(own)
    local, reduced = tape.get_local_and_global_gradients(loss, [shared, own])
    assert local[0][0] is own and local[0][1] == (rank + 1) / (2 if scale else 1)
    assert reduced[0][0] is shared and reduced[0][1] == 1.5


@table.case
def test_a_rank_outside_the_set_keeps_its_gradients():
    first = hvd.add_process_set([0])
    wrap = lambda tape: hvd.DistributedGradientTape(tape, process_set=first)  # noqa: E731
    assert tape_gradients([tf.Variable(0.0)], wrap) == [rank + 1]
    hvd.remove_process_set(first)


@table.case
@mock.patch("horovod.common.gradients.is_elastic", lambda: True)  # So a set of one reduces too.
def test_gradients_that_were_reduced_in_a_subset_are_still_reduced_over_all():
    alone = [hvd.add_process_set([each]) for each in range(2)]
    weight, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0))
    wrap = lambda tape: hvd.DistributedGradientTape(tape, process_set=alone[rank])  # noqa: E731
    optimizer.apply(tape_gradients([weight], wrap), [weight])
    assert weight == -1.5
    for each in alone:
        hvd.remove_process_set(each)


@table.case
def test_ranks_that_lack_different_gradients_get_an_error():
    variables = [tf.Variable(0.0), tf.Variable(0.0)]
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = 2 * variables[rank]
    with pytest.raises(tf.errors.FailedPreconditionError):
        tape.gradient(loss, variables)


@table.case(as_dense=[False, True])
def test_embeddings(as_dense):
    rows = tf.Variable(tf.zeros([3, 1]))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(rows, [rank, 2]))
    gradient = hvd.DistributedGradientTape(tape, sparse_as_dense=as_dense).gradient(loss, rows)
    assert isinstance(gradient, tf.IndexedSlices) != as_dense
    assert_allclose(tf.convert_to_tensor(gradient), [[0.5], [0.5], [1]])


V1_OPTIMIZERS = {
    "plain": ({}, [-1.5, -3, -4.5, -6]),
    "summed passes": ({"backward_passes_per_step": 2}, [0, -3, -3, -6]),
    "averaged passes": (
        {"backward_passes_per_step": 2, "average_aggregated_gradients": True},
        [0, -1.5, -1.5, -3],
    ),
    # Parallel steps, of 1 and 2, combine to their mean.
    "adasum": ({"op": 2}, [-1.5, -3, -4.5, -6]),
    "adasum over passes": ({"op": 2, "backward_passes_per_step": 2}, [None, -3, None, -6]),
}


@table.case(case=V1_OPTIMIZERS, resource=[True, False])
def test_v1_training(case, resource):
    settings, expected = case
    (v1.enable_control_flow_v2 if resource else v1.disable_control_flow_v2)()
    with v1.Graph().as_default():
        weight = v1.Variable(float(rank), use_resource=resource)
        steps = v1.train.get_or_create_global_step()
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(1, 0), **settings)
        step = optimizer.minimize((rank + 1) * weight, steps)
        v1.enable_control_flow_v2()
        assert optimizer.get_slot(weight, "momentum") in optimizer.variables()
        hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            for number, wanted in enumerate(expected, 1):
                session.run(step)
                assert session.run(steps) == number
                if wanted is not None:
                    assert_allclose(session.run(weight), wanted)


@table.case
def test_v1_passes_need_only_the_global_initializer():
    with v1.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable(0.0)
        optimizer = v1.train.GradientDescentOptimizer(1)
        step = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2).minimize(
            (rank + 1) * weight
        )
        session.run(v1.global_variables_initializer())
        session.run(step)
        session.run(hvd.broadcast_global_variables(0))
        session.run(step)
        assert session.run(weight) == -3


@table.case(runner=RUNNERS)
def test_a_v1_optimizer_without_a_session(runner):
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1))
    runner(lambda: optimizer.minimize(lambda: (rank + 1) * weight, var_list=[weight]) and None)()
    assert weight == -1.5


@table.case
def test_elastic_state_in_a_session():
    with v1.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable(float(rank + 1))
        session.run(weight.initializer)
        state = hvd.elastic.TensorFlowState(session=session, batch=rank + 5)
        state.sync()
        session.run(weight.assign(9))
        state.batch = 9
        state.restore()
        assert (session.run(weight), state.batch) == (1, 5)


@table.case
def test_memory_does_not_grow():
    def resident_mib():
        gc.collect()
        with open("/proc/self/statm") as numbers:
            return int(numbers.read().split()[1]) / 256

    def step(x):
        return hvd.allgather(hvd.allreduce(x))

    sizes, x, traced = [], tf.ones(1 << 16), tf.function(step)
    for _ in range(2):
        for _ in range(200):
            step(x), traced(x)
        sizes.append(resident_mib())
    assert sizes[1] - sizes[0] < 30  # Leaking one result a step would cost 50.


@table.case
def test_graphs_outlive_a_session_of_hvd():
    step = tf.function(lambda: sum_of(1.0))
    assert step() == 2
    hvd.shutdown()
    with pytest.raises(tf.errors.FailedPreconditionError, match="hvd.init"):
        step()
    hvd.init(process_sets="dynamic")
    assert step() == 2


@table.case
def test_a_peer_that_has_left_is_an_unknown_error():
    if rank == 0:
        with pytest.raises(tf.errors.UnknownError, match="Horovod has been shut down"):
            tf.function(lambda: sum_of(1.0))()
    hvd.shutdown()
    hvd.init(process_sets="dynamic")


@table.case(side=["compute", "training"])
@mock.patch("socket.gethostname", lambda: "localhost")
def test_data_service(side):
    """Both ranks are compute workers, in threads, and train too."""
    from horovod.tensorflow.data import compute_service as service

    path = os.path.abspath(f"{side}.json")
    if rank == 0:
        service.TfDataServiceConfig.create(path, dispatchers=1, workers=2, dispatcher_side=side)
    config = service.TfDataServiceConfig.read(path, wait_for_file_creation=True)
    assert config == service.TfDataServiceConfig.from_dict(json.loads(json.dumps(config.to_dict())))
    worker = threading.Thread(target=service.compute_worker_fn, args=[config])
    worker.start()
    with service.tf_data_service(config, rank):
        dataset = tf.data.Dataset.range(20).send_to_data_service(config, rank, reuse_dataset=True)
        seen = hvd.allgather_object([int(number) for number in dataset])
    assert sorted(seen[0] + seen[1]) == list(range(20))
    config.compute_client().shutdown()
    worker.join()
