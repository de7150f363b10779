"""Calls that are waited for at once: huddles within a host, and parcels between hosts.

test_conformance.py checks their results for every dtype. These tests are about the ways in and out.
"""

import os
import random
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from harness import CaseTable, abi, run, start
from harness.abi import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER, WILL_WAIT
from harness.job import wait_until

ONE_HOST, THREE_HOSTS = "localhost:3", "localhost:2,127.0.0.1:1,127.0.0.2:1"
TWO_HOSTS = "localhost:2,127.0.0.1:2"
KINDS = [ALLREDUCE, ALLGATHER, BROADCAST, ALLTOALL, REDUCESCATTER]
table = CaseTable(ONE_HOST, TWO_HOSTS, THREE_HOSTS, setup=abi.shared_session)
job = abi.shared_session


def input_of(rank, rows, salt):
    return (np.arange(rows * 2, dtype=np.float32) % 97 + 100 * rank + salt).reshape(rows, 2)


def check_call(kind, rows, salt=0, flags=WILL_WAIT, **options):
    """`rows` is for each rank."""
    rank, size = job().rank, job().size
    inputs = [input_of(each, rows * size, salt) for each in range(size)]
    result = job().run(kind, inputs[rank], flags=flags, root_rank=salt % size, **options)
    expected = {
        ALLREDUCE: lambda: sum(inputs),
        ALLGATHER: lambda: np.concatenate(inputs),
        BROADCAST: lambda: inputs[salt % size],
        ALLTOALL: lambda: np.concatenate([np.split(each, size)[rank] for each in inputs]),
        REDUCESCATTER: lambda: np.split(sum(inputs), size)[rank],
    }[kind]()
    np.testing.assert_array_equal(result, expected, strict=True)


@table.case
def test_ranks_need_not_agree_on_whether_they_wait():
    common, own = random.Random(0), random.Random(job().rank + 1)
    for salt in range(400):
        kind, rows = common.choice(KINDS), common.choice([0, 1, 100, 170, 171, 128, 129, 9000])
        name = common.choice([None, None, "a", "b"])
        check_call(kind, rows, salt, flags=WILL_WAIT if own.random() < 0.85 else 0, name=name)


@table.case
def test_one_large_part_keeps_an_allgather_off_the_cards():
    for large in range(job().size):
        parts = [input_of(rank, 3000 if rank == large else 2, 0) for rank in range(job().size)]
        result = job().run(ALLGATHER, parts[job().rank], flags=WILL_WAIT)
        np.testing.assert_array_equal(result, np.concatenate(parts))


@table.case
def test_a_call_too_long_for_a_card():
    inputs = [np.full((1, 1, 1), job().rank + index, np.int32) for index in range(1500)]
    results = job().submit(ALLREDUCE, *inputs, flags=WILL_WAIT).wait()
    size = job().size
    assert [each.item() for each in results] == [sum(range(i, i + size)) for i in range(1500)]


@table.case
def test_threads_whose_calls_cross():
    errors = []

    def calls(name, kind):
        try:
            for salt in range(150):
                check_call(kind, 1 + salt % 2 * 999, salt, name=name)
        except BaseException as error:
            errors.append(error)

    threads = [
        threading.Thread(target=calls, args=(f"thread{index}", kind))
        for index, kind in enumerate(KINDS[:3])
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors


@table.case
def test_a_mismatch_names_the_ranks_and_spoils_nothing():
    odd = job().rank == 1
    ones = np.ones(4, np.float32)
    for kind, array, options, text in [
        (ALLREDUCE, np.ones(4 + odd, np.float32), {}, r"rank 1 sent .* float32\[5\]"),
        (ALLREDUCE, ones.astype(np.int32) if odd else ones, {}, r"rank 1 sent .* int32\[4\]"),
        (ALLREDUCE, np.ones(4 + odd * 9999, np.float32), {}, r"rank 1 sent .*\[10003\]"),
        (ALLREDUCE, ones, {"prescale": 1 + odd}, "rank 1 sent .* prescale 2"),
        (BROADCAST, ones, {"root_rank": odd}, "rank 1 sent broadcast from root 1"),
        (ALLGATHER if odd else ALLREDUCE, ones, {}, "rank 1 sent allgather"),
        (ALLGATHER, np.float32(1), {}, "at least one dimension"),
        (REDUCESCATTER, ones, {"reduce_op": abi.ADASUM}, "does not support Adasum"),
    ]:
        with pytest.raises(abi.Error, match=text) as caught:
            job().run(kind, array, flags=WILL_WAIT, **options)
        assert caught.value.code == abi.MISMATCH
        check_call(ALLREDUCE, 3)


@table.case
def test_a_late_rank():
    for late in range(job().size):
        if job().rank == late:
            time.sleep(0.1)  # The others give up the huddle after 40 ms.
        check_call(ALLREDUCE, 3, late)
        check_call(ALLGATHER, 3, late)


@table.case
def test_joined_ranks_count_as_zeros_in_a_minimum():
    for turn in range(job().rank + 1):
        least = job().run(ALLREDUCE, np.full(2, 5), reduce_op=abi.MIN, flags=WILL_WAIT)
        assert least.tolist() == ([5, 5] if turn == 0 else [0, 0])
    job().value(abi.JOIN, flags=WILL_WAIT)
    check_call(ALLREDUCE, 3)


@table.case
def test_a_set_is_removed_under_a_huddle():
    number = job().value(abi.ADD, values=[0, 1])
    if job().rank == 0:
        lonely = job().submit(ALLREDUCE, np.ones(1), process_set=number, flags=WILL_WAIT)
    job().value(abi.REMOVE, process_set=number)
    if job().rank == 0:
        with pytest.raises(abi.Error, match="was removed while it was in flight"):
            lonely.wait()


@table.case
def test_reruns_give_the_same_bits_whoever_comes_first():
    noise = np.random.default_rng(job().rank).standard_normal(500).astype(np.float32)
    pauses = random.Random(job().rank)
    results = set()
    for _ in range(20):
        time.sleep(pauses.random() / 500)
        results.add(job().run(ALLREDUCE, noise, flags=WILL_WAIT).tobytes())
    assert len(results) == 1


@table.case(layouts=[ONE_HOST], dtype=[np.float16, np.float32, np.int8])
def test_a_huddle_gives_the_bits_that_the_agent_would(dtype):
    noise = (np.random.default_rng(job().rank).standard_normal(500) * 40).astype(dtype)
    for op in (abi.SUM, abi.AVERAGE, abi.PRODUCT):
        options = {"reduce_op": op, "prescale": 0.3, "postscale": 1.7}
        results = [job().run(ALLREDUCE, noise, flags=flag, **options) for flag in (0, WILL_WAIT)]
        assert results[0].tobytes() == results[1].tobytes()


def sleeps(pids, thread):
    """How often the threads of that name have gone to sleep."""
    statuses = [
        path.read_text() for pid in pids for path in Path(f"/proc/{pid}").glob("task/*/status")
    ]
    counts = [
        int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)[1])
        for status in statuses
        if status.startswith(f"Name:\t{thread}\n")
    ]
    assert counts
    return sum(counts)


def calls_between_markers(folder, rows):
    check_call(ALLREDUCE, 10_000)
    print("ready")
    wait_until((folder / "go").exists, "the start")
    for salt in range(200):
        for kind in KINDS:
            check_call(kind, rows[salt % len(rows)], salt)
    print("done")
    wait_until((folder / "stop").exists, "the end")


@pytest.mark.parametrize(
    ("hosts", "rows", "spared"),
    [("localhost:2", [10, 5000], "hvd-agent"), ("localhost:1,127.0.0.1:1", [10], "hvd-exchange")],
)
def test_a_thousand_unnamed_calls_leave_a_thread_asleep(tmp_path, hosts, rows, spared):
    with start(calls_between_markers, tmp_path, rows, hosts=hosts) as running:
        running.wait_for_output("ready", 2)
        before = sleeps(running.pids("hvd-agent"), spared)
        (tmp_path / "go").touch()
        running.wait_for_output("done", 2)
        assert sleeps(running.pids("hvd-agent"), spared) - before < 250
        (tmp_path / "stop").touch()
        running.wait()


def wait_alone():
    check_call(ALLREDUCE, 1)
    if job().rank == 1:
        time.sleep(60)
    check_call(ALLREDUCE, 1)


@pytest.mark.parametrize("hosts", ["localhost:2", "localhost:1,127.0.0.1:1"])
def test_a_stall_is_reported(hosts):
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 0.5}
    with start(wait_alone, hosts=hosts, env=env) as running:
        running.wait_for_output(r"waits for noname\.1\nMissing ranks:\n1: \[noname\.1\]")


def leave_early():
    check_call(ALLREDUCE, 1)
    if job().rank == 1:
        return None
    with pytest.raises(abi.Error) as caught:
        check_call(ALLREDUCE, 1)
    return caught.value.code


def test_a_shutdown_ends_a_huddle():
    assert run(leave_early, hosts="localhost:2").values == [abi.SHUT_DOWN, None]


def reduce_until_an_error():
    check_call(ALLREDUCE, 1)
    print("running")
    try:
        while True:
            check_call(ALLREDUCE, 1)
    except abi.Error as error:
        print("caught:", error)


def test_ranks_that_only_huddle_notice_a_stopped_agent():
    env = {"HVD_SILENCE_TIMEOUT_SECONDS": 1}
    with start(reduce_until_an_error, hosts="localhost:2", env=env) as running:
        running.wait_for_output("running", 2)
        (agent,) = running.pids("hvd-agent")
        os.kill(agent, signal.SIGSTOP)
        running.wait_for_output("caught: .*the agent on host localhost has been silent")
