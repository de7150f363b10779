"""What is particular to horovod.tensorflow. test_adapters.py has the plain collectives."""

import gc
import json
import os
import threading
from pathlib import Path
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
    # Calls that read different variables may run in any order. Each rank delays a different one.
    inner = tf.function(lambda variable, zero: sum_of(variable + zero, name="inner"))
    variables = [tf.Variable(1.0), tf.Variable(10.0)]

    @tf.function
    def step():
        late = sum_of(sum_of(0.0, name="first"), name="second")
        return [inner(x, late if i == rank else tf.zeros(())) for i, x in enumerate(variables)]

    assert step() == [2, 20]


@table.case
def test_nodes_that_only_one_rank_has_do_not_change_the_names():
    inner = tf.function(lambda x: sum_of(x, name="inner"))
    count = tf.Variable(0)
    log = tf.function(lambda: count.assign_add(1))

    def guarded(x):
        return tf.cond(x > 0, lambda: sum_of(x * 2), lambda: x)

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            if rank == 0:
                log(), x + 0, x + 0, tf.cond(x > 0, log, log)
            sums = [sum_of(x + 1), sum_of(x + 2), inner(x), inner(10 * x), guarded(x)]
        return sums, tape.gradient(sums, x)

    assert step(tf.constant(1.0)) == ([4, 6, 2, 20, 4], 2 * (1 + 1 + 1 + 10 + 2))


@table.case
def test_one_rank_may_retrace_and_trace_in_another_order():
    first, second = tf.function(lambda x, _: sum_of(x + 1)), tf.function(lambda x: sum_of(x + 2))
    one = tf.constant(1.0)
    if rank == 0:
        second.get_concrete_function(one)
    assert [first(one, 0), second(one), first(one, rank)] == [4, 6, 4]


@table.case
def test_inputs_and_the_users_scopes_still_tell_collectives_apart():
    order = range(3) if rank else range(2, -1, -1)

    @tf.function(autograph=False)
    def step(x):
        inputs, scoped = [x + i for i in range(3)], {}
        for i in order:
            with tf.name_scope(f"tower_{i}"):
                scoped[i] = sum_of(inputs[i], name="loss")
        return {i: sum_of(inputs[i]) for i in order}, scoped

    assert step(tf.constant(0.0)) == ({0: 0, 1: 2, 2: 4},) * 2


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


@table.case(runner=RUNNERS)
def test_the_average_of_integer_slices_is_a_true_division(runner):
    def mean(dtype):
        values = tf.constant([[3]], dtype)
        return hvd.allreduce(tf.IndexedSlices(values, [rank], tf.constant([2, 1]))).values

    for dtype in (tf.int8, tf.int32, tf.int64):
        values, divided = runner(mean)(dtype), tf.ones(1, dtype) / 2
        assert (values.dtype, values.numpy().tolist()) == (divided.dtype, [[1.5], [1.5]])


# The collective, and each rank's gradient of (rank + 1) * sum(collective(x)), for 3 ones as x.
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


@table.case
def test_the_gradient_of_alltoall_has_the_incoming_dtype():
    x = tf.ones(3, tf.float64)
    with tf.GradientTape() as tape:
        tape.watch(x)
        output, _ = hvd.alltoall(x, [1, 1])
    gradient = tape.gradient(output, x, tf.fill([2], rank + 1.0))
    assert (gradient.dtype, gradient.numpy().tolist()) == (tf.float32, [1, 2, 0])


@table.case(runner=RUNNERS, named=[False, True])
def test_ranks_that_differentiate_in_different_orders_never_mix_gradients(runner, named):
    def gradients(x, y):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([x, y])
            of_x, of_y = sum_of(x, name="x" * named), 10 * sum_of(y, name="y" * named)
        if rank:
            return [tape.gradient(of_y, y), tape.gradient(of_x, x)][::-1]
        return [tape.gradient(of_x, x), tape.gradient(of_y, y)]

    inputs = tf.constant(1.0), tf.constant(1.0)
    if runner is RUNNERS["traced"]:
        assert runner(gradients)(*inputs) == [2, 20]
    else:
        with pytest.raises(tf.errors.FailedPreconditionError, match="different orders"):
            gradients(*inputs)


# The collective, the same on all ranks' inputs in one process, and the number that the collective's
# gradient divides by.
ON_ALL_INPUTS = {
    "allreduce": (lambda x: hvd.allreduce(x), lambda xs: [(xs[0] + xs[1]) / 2] * 2, 1),
    "allgather": (lambda x: hvd.allgather(x), lambda xs: [tf.concat(xs, 0)] * 2, 2),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda xs: [xs[1] + 0 * xs[0]] * 2, 2),
    "alltoall": (lambda x: hvd.alltoall(x), lambda xs: tf.unstack(tf.stack(xs, 1)), 1),
}


@table.case(runner=RUNNERS, case=ON_ALL_INPUTS)
def test_a_gradient_penalty_is_that_of_one_process(runner, case):
    collective, on_all_inputs, divisor = case

    def penalty_gradient(inputs, outputs_of, divisor):
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            with tf.GradientTape() as inner:
                inner.watch(inputs)
                loss = tf.add_n([tf.reduce_sum(y**3) for y in outputs_of(inputs)]) / divisor
            slopes = inner.gradient(loss, inputs)
            penalty = tf.add_n([tf.reduce_sum(slope**2) for slope in slopes]) / divisor
        return outer.gradient(penalty, inputs)

    inputs = [tf.constant([1.0, 2.0]), tf.constant([-3.0, 0.5])]
    (ours,) = runner(lambda x: penalty_gradient([x], lambda xs: [collective(*xs)], 1))(inputs[rank])
    assert_allclose(ours, penalty_gradient(inputs, on_all_inputs, divisor)[rank], rtol=1e-5)


@table.case(writer=["this version", "an earlier version"])
def test_a_saved_model_runs_and_has_gradients(writer):
    path = Path(__file__).parent / "stored/sums"
    if writer == "this version":
        inner, module = tf.function(lambda x: sum_of(x, name="inner")), tf.Module()
        module.sums = tf.function(
            lambda x, y: (sum_of(2 * x), sum_of(3 * y), inner(x), inner(y)), [tf.TensorSpec([])] * 2
        )
        tf.saved_model.save(module, path := f"sums{rank}")
    loaded, inputs = tf.saved_model.load(str(path)), [tf.constant(1.0), tf.constant(10.0)]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        sums = loaded.sums(*inputs)
    assert list(sums) == [4, 60, 2, 20]
    assert tape.gradient(sums, inputs) == [6, 8]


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


@table.case(runner=RUNNERS)
def test_variables_are_broadcast_by_name_or_not_at_all(runner):
    a, b = tf.Variable(1.0 + rank, name="a"), tf.Variable(10.0 + rank, name="b")
    runner(lambda: hvd.broadcast_variables([b, a] if rank else [a, b], 0) and None)()
    assert [a, b] == [1, 10]
    for own in ([a], [b]), ([a], []):
        with pytest.raises(tf.errors.FailedPreconditionError, match="different variables"):
            runner(lambda own=own: hvd.broadcast_variables(own[rank], 0) and None)()
    assert [a, b] == [1, 10]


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
    optimizer.apply_gradients(zip(tape_gradients([weight], wrap), [weight], strict=True))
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


# For rank 0 and rank 1: the variables in the loss, and the sources. A capital is read by row.
DIFFERENT_LISTS = {
    "filtered": [("a", "a"), ("b", "b")],
    "reordered": [("ab", "ab"), ("ab", "ba")],
    "none at all": [("a", "a"), ("b", "a")],
    "sparse and dense": [("Ab", "ab"), ("aB", "ab")],
}


@table.case(case=DIFFERENT_LISTS)
def test_ranks_whose_lists_of_gradients_differ_get_an_error(case):
    variables = {name: tf.Variable([0.0], name=name) for name in "ab"}
    used, sources = case[rank]
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = sum(
            tf.gather(variables[x.lower()], [0]) if x.isupper() else variables[x] for x in used
        )
    with pytest.raises(tf.errors.FailedPreconditionError, match="different variables"):
        tape.gradient(loss, [variables[name] for name in sources])


@table.case
def test_generic_names_let_the_ranks_name_their_variables_differently():
    weight = tf.Variable(0.0, name=f"weight{rank}")
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = (rank + 1) * weight
    assert tape.gradient(loss, weight, use_generic_names=True) == 1.5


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
def test_a_wrapper_shares_the_attributes_and_checkpoints_of_what_it_wraps():
    class Counting(v1.train.AdamOptimizer):
        steps = 0

        def apply_gradients(self, *args, **kwargs):
            self.steps += 1
            return super().apply_gradients(*args, **kwargs)

    def train(weight, optimizer):
        for _ in range(2):
            optimizer.minimize(lambda: weight**2, var_list=[weight])
        return weight.numpy()

    weight, optimizer = tf.Variable(1.0), hvd.DistributedOptimizer(inner := Counting(0.25))
    train(weight, optimizer)
    assert optimizer.steps == 2
    optimizer.steps = 7
    assert inner.steps == 7

    path = tf.train.Checkpoint(weight=weight, optimizer=optimizer).write(f"checkpoint{rank}")
    other, resumed = tf.Variable(0.0), hvd.DistributedOptimizer(Counting(0.25))
    tf.train.Checkpoint(weight=other, optimizer=resumed).read(path)
    assert train(other, resumed) == train(weight, optimizer)

    hvd.DistributedGradientTape(tape := tf.GradientTape()).note = "shared"
    assert tape.note == "shared"


@table.case
def test_elastic_state_goes_by_name_and_takes_the_holders_shapes():
    queue = tf.Variable([7.0] * (3 - rank), name="queue", shape=tf.TensorShape(None))
    a, b = tf.Variable(1.0 + rank, name="a"), tf.Variable(10.0 + rank, name="b")
    hvd.elastic.TensorFlowState([b, a, queue] if rank else [queue, a, b]).sync()
    assert [x.numpy().tolist() for x in (a, b, queue)] == [1, 10, [7, 7, 7]]
    for own, problem in [
        ([a], "lacks.*'b#0'"),
        ([a, tf.Variable([0.0], name="b")], r"b#0 is .*\(1,"),
    ]:
        with pytest.raises(hvd.HorovodInternalError, match=f"rank 1 can't take.*{problem}"):
            hvd.elastic.TensorFlowState(own if rank else [a, b]).sync()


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
