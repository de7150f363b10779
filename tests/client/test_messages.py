"""Send and receive: against a model, with faults, and the bytes that cross between hosts."""

import atexit
import collections
import dataclasses
import functools
import os
import random
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from harness import CaseTable, Cluster, Layout, abi, fake_nvidia, run, wait_until
from harness.messages import ANY_RANK, receive, send

ONE_HOST, SPREAD = "localhost:3", "localhost:1,127.0.0.1:1,127.0.0.2:1"
# Around the sizes at which a tensor stops being enclosed, and fills a piece or a dock's slot.
BYTES = [0, 16, 1000, 8 << 10, (8 << 10) + 16, 64 << 10, 200_000, 512 << 10, (5 << 19) + 16]
SMALL, LARGE = 10, 3 << 20
slow = functools.partial(pytest.param, marks=pytest.mark.extended)


@functools.cache
def session():
    job = abi.Session()
    atexit.register(job.close)
    atexit.register(job.value, abi.BARRIER)  # The others may still be in the last case.
    return job


def barrier():
    session().value(abi.BARRIER)


def failure_of(action):
    with pytest.raises(abi.Error) as caught:
        action()
    return caught.value.code, str(caught.value)


table = CaseTable(ONE_HOST, SPREAD, setup=session)


@dataclasses.dataclass
class Planned:
    """One message of a random program."""

    sender: int
    receiver: int
    label: tuple  # The set, the tag and the name.
    from_anyone: bool
    on_gpu: bool
    dtype: str
    length: int
    mismatched: bool
    seed: int

    def values(self):
        return np.random.default_rng(self.seed).integers(1, 100, self.length).astype(self.dtype)


def plan_round(rng, sets, has_gpu):
    planned, anyones = [], {}
    for _ in range(rng.choice([1, 10, 60, 200])):
        chosen = rng.choice(sorted(sets))
        sender, receiver = rng.sample(sets[chosen], 2)
        dtype = rng.choice(["u1", "i2", "f4", "f8", "c16"])
        size = rng.choice(BYTES if rng.random() < 0.25 else BYTES[:4])
        kind = has_gpu and rng.random() < 0.7, dtype, size // np.dtype(dtype).itemsize
        from_anyone = rng.random() < 0.25
        label = chosen, rng.choice([0, -1, 1 << 40]), "anyone" if from_anyone else rng.choice("ab")
        if from_anyone:  # Any of these receives may get any of these sends.
            kind = anyones.setdefault((receiver, label), kind)
        mismatched = not from_anyone and rng.random() < 0.05
        planned.append(
            Planned(sender, receiver, label, from_anyone, *kind, mismatched, rng.getrandbits(30))
        )
    return planned


def interleave(queues, rng):
    """A random order that keeps the order within each queue."""
    turns = [key for key, queue in queues.items() for _ in queue]
    rng.shuffle(turns)
    left = {key: iter(queue) for key, queue in queues.items()}
    return [next(left[key]) for key in turns]


def begin(job, message, rng):
    """Returns the operation, and the view of its array that takes part."""
    view = rng.choice([lambda array: array[: len(array) // 2], lambda array: array[::2]])
    options = dict(zip(["process_set", "tag", "name"], message.label, strict=True), view=view)
    if message.sender == job.rank:
        array = np.zeros(2 * message.length, message.dtype)
        view(array)[:] = message.values()
        return send(job, array, message.receiver, **options), view
    array = np.zeros(2 * (message.length + message.mismatched), message.dtype)
    return receive(job, array, ANY_RANK if message.from_anyone else message.sender, **options), view


def random_program(seed, rounds):
    job = abi.Session()
    device, host = job.device, abi.Host()
    rng, own = random.Random(seed), random.Random(seed * 100 + job.rank)
    world = list(range(job.size))
    sets = {0: world}
    for _ in range(rounds):
        if (members := sorted(rng.sample(world, rng.randint(2, job.size)))) not in sets.values():
            sets[job.value(abi.ADD, values=members)] = members
        calls, sent_to_anyone = collections.defaultdict(list), collections.defaultdict(list)
        for message in plan_round(rng, sets, device.ordinal != abi.CPU):
            if job.rank == message.receiver and message.from_anyone:
                sent_to_anyone[message.sender, message.label].append(message)
                calls[ANY_RANK, message.label].append(message)
            elif job.rank in (message.sender, message.receiver):
                calls[message.sender, message.receiver, message.label].append(message)
        total = job.submit(abi.ALLREDUCE, np.ones(rng.choice([1, 100_000]), "f4"))
        begun = []
        for message in interleave(calls, own):
            job.device = device if message.on_gpu else host
            begun.append((message, *begin(job, message, own)))
            if own.random() < 0.05:
                own.choice(begun)[1].is_done(own.choice([0, 2]))
        job.device = device
        time.sleep(own.choice([0, 0, 0.02]))
        own.choice(begun)[1].is_done(-1) if begun else None
        for message, operation, view in begun:
            if message.mismatched:
                assert failure_of(operation.wait)[0] == abi.MISMATCH
                continue
            array = operation.wait()
            if message.sender != job.rank and message.from_anyone:
                message = sent_to_anyone[operation.peer, message.label].pop(0)  # noqa: PLW2901
            assert operation.peer == message.sender + message.receiver - job.rank
            assert np.array_equal(view(array), message.values()), message
            assert np.count_nonzero(array) == message.length, message
        assert (total.wait()[0] == job.size).all()
        job.value(abi.BARRIER)  # A receive from any rank must not get the next round's message.
        if len(sets) > 1 and rng.random() < 0.5:
            doomed = rng.choice(sorted(sets)[1:])
            job.value(abi.REMOVE, process_set=doomed)
            del sets[doomed]
    job.close()


@pytest.mark.parametrize(
    "hosts",
    [
        "localhost:4",
        "localhost:2,127.0.0.1:2,127.0.0.2:1",
        slow("localhost:2"),
        slow("localhost:1,127.0.0.1:1"),
        slow(",".join(f"127.0.0.{n}:1" for n in range(1, 12))),  # A tree of three levels.
    ],
)
def test_a_random_program(hosts):
    run(random_program, int(os.environ.get("HVD_TEST_SEED", len(hosts))), 12, hosts=hosts)


@pytest.mark.parametrize(
    "env",
    [
        {"HVD_TRANSPORT": "gloo"},
        slow({"HVD_TRANSPORT": "fabric", "FI_PROVIDER": "tcp"}),
        slow({"HVD_ENCRYPT": 1, "HVD_TCP_CONNECTIONS": 2}),
        *[slow({"HOROVOD_CPU_OPERATIONS": "CCL"})] * ("CCL_ROOT" in os.environ),
    ],
    ids=str,
)
def test_a_random_program_on_the_other_back_ends(env):
    run(random_program, 1, 4, hosts=SPREAD, env=env)


@fake_nvidia.needed
@pytest.mark.parametrize("route", ["peer", slow("peer-pinned"), slow("nccl"), slow("pinned")])
def test_a_random_program_on_gpus(route):
    env = fake_nvidia.environment("gpus=2") | {"HVD_GPU_ROUTE": route, "HVD_TEST_GPUS": "010"}
    env["HVD_GPU_CHUNK_BYTES"] = 1 << 18
    seed = int(os.environ.get("HVD_TEST_SEED", len(route)))
    run(random_program, seed, 5, hosts="localhost:2,127.0.0.1:1", env=env)


@table.case
def test_wrong_calls_are_refused():
    job, array = session(), np.zeros(3)
    pair, other = job.value(abi.ADD, values=[0, 1]), (job.rank + 1) % 3
    calls = [
        (lambda: send(job, array, job.rank), "send: a rank can't send to itself"),
        (lambda: send(job, array, ANY_RANK), "there is no rank -1"),
        (lambda: receive(job, array, 3), "receive: there is no rank 3 in a job of size 3"),
        (lambda: send(job, array, other, process_set=99), "not a member of process set 99"),
        (lambda: send(job, array, other, name="n" * 1025), "has 1025 bytes"),
        (lambda: receive(job, array, other, view=lambda a: np.broadcast_to(a, (2, 3))), "expanded"),
        (lambda: send(job, array, 2 if job.rank < 2 else 0, process_set=pair), "rank 2 is not a"),
    ]
    for call, words in calls:
        code, text = failure_of(call)
        assert code == abi.INVALID and words in text, text
    job.value(abi.REMOVE, process_set=pair)


@table.case(length=[SMALL, LARGE])
def test_a_mismatch_names_both_ranks_and_the_next_message_arrives(length):
    job, calls = session(), {0: send, 2: receive}
    if job.rank in calls:
        array = np.zeros(length, "i4" if job.rank else "f4")
        assert failure_of(calls[job.rank](job, array, 2 - job.rank, tag=7).wait) == (
            abi.MISMATCH,
            f"{calls[job.rank].__name__} from rank 0 to rank 2 (tag 7): the ranks' calls are "
            f"mismatched: rank 0 sent float32[{length}]; rank 2 expected int32[{length}]",
        )
        shaped = np.full((2, 3) if job.rank else 6, job.rank + 1)
        assert (calls[job.rank](job, shaped, 2 - job.rank, tag=7).wait() == 1).all()


@table.case
def test_a_send_waits_for_its_receive():
    job = session()
    sent = send(job, np.ones(SMALL), 1) if job.rank == 0 else None
    assert job.rank != 0 or not sent.is_done(100)
    barrier()
    if job.rank < 2:
        assert (sent or receive(job, np.zeros(SMALL), 0)).wait().all()


@table.case(length=[SMALL, LARGE])
def test_a_rank_that_computes_does_not_hold_up_its_peer(length):
    job = session()
    for busy in (0, 1):
        flag = Path(f"finished-{length}-{busy}")
        if job.rank < 2:
            call = receive if job.rank else send
            operation = call(job, np.full(length, job.rank + 1, "u1"), 1 - job.rank)
            if job.rank == busy:
                wait_until(flag.exists, "the peer", 30)
            assert (operation.wait() == 1).all()
            flag.touch()


def resident_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@table.case
def test_unwanted_messages_hold_up_no_others_and_take_little_memory():
    job, count, flag = session(), 3000, Path("got-through")
    before = resident_bytes()
    barrier()
    if job.rank == 0:
        sends = [send(job, np.full(2048, n, "i4"), 1) for n in range(count)]
        send(job, np.ones(LARGE, "u1"), 2).wait()
        send(job, np.ones(1), 1, tag=1).wait()
        for each in sends:
            each.wait()
    elif job.rank == 1:
        wait_until(flag.exists, "rank 2's message", 30)
        receive(job, np.zeros(1), 0, tag=1).wait()  # It comes after all the others.
        assert resident_bytes() - before < count * 8192 / 4
        for n in range(count):
            assert (receive(job, np.zeros(2048, "i4"), 0).wait() == n).all()
    else:
        assert receive(job, np.zeros(LARGE, "u1"), 0).wait().all()
        flag.touch()


@table.case
def test_removing_a_set_fails_its_messages_and_the_next_set_gets_none_of_them():
    job = session()
    doomed = job.value(abi.ADD, values=[0, 2])
    calls = {0: send, 2: functools.partial(receive, tag=1)}
    if job.rank in calls:
        operation = calls[job.rank](job, np.ones(SMALL), 2 - job.rank, process_set=doomed)
    job.value(abi.REMOVE, process_set=doomed)
    # Ids are reused in the order of their removal.
    while (successor := job.value(abi.ADD, values=[0, 2])) != doomed:
        job.value(abi.REMOVE, process_set=successor)
    if job.rank in calls:
        call = receive if job.rank else send
        array = call(job, np.full(SMALL, 5.0 + job.rank), 2 - job.rank, process_set=doomed).wait()
        assert (array == 5).all()
        code, text = failure_of(operation.wait)
        assert code == abi.MISMATCH and f"process set {doomed} was removed" in text
    job.value(abi.REMOVE, process_set=doomed)


ON_FAKE_GPUS = {"HVD_TEST_MEMORY": "fake", "HVD_CUDA_LIBRARY": abi.FAKE_GPU}
on_gpus = Layout("gpus", ONE_HOST, ON_FAKE_GPUS, (pytest.mark.checkout,))


@table.case(layouts=[on_gpus])
def test_a_tensor_on_a_gpu_does_not_match_one_in_host_memory():
    job = session()
    gpu = job.device
    if job.rank < 2:
        job.device = abi.Host() if job.rank else gpu
        operation = (receive if job.rank else send)(job, np.ones(3), 1 - job.rank)
        job.device = gpu
        text = failure_of(operation.wait)[1]
        assert text.endswith("sent float64[3] on a GPU; rank 1 expected float64[3]"), text


def pass_round_with_all_sets_taken():
    job = abi.Session()
    for number in range(1024):
        members = [rank for rank in range(job.size) if (number + 1) >> rank & 1]
        last = job.value(abi.ADD, values=members)
        if number == 1000:  # The sets behind these messages are not among the 1,024.
            pass_round(job, 1)
    pass_round(job, 2)
    job.value(abi.BARRIER)
    job.close()
    return last


def pass_round(job, distance):
    sent = send(job, np.full(100, job.rank), (job.rank + distance) % job.size)
    received = receive(job, np.zeros(100, int), ANY_RANK)
    assert (received.wait() == (job.rank - distance) % job.size).all()
    sent.wait()


@pytest.mark.extended
@pytest.mark.checkout
def test_messages_on_gpus_use_up_no_process_sets():
    env = ON_FAKE_GPUS | {"HVD_GPU_CHUNK_BYTES": 1 << 16}
    assert run(pass_round_with_all_sets_taken, np=11, env=env).values == [1024] * 11


def leave_at_once(length):
    """Rank 1 shuts down the moment that it has its message, and rank 2 is left without partners."""
    job = abi.Session()
    if job.rank == 2:
        operations = [send(job, np.ones(length), 0, tag=1), receive(job, np.ones(length), ANY_RANK)]
    job.value(abi.BARRIER)
    if job.rank == 2:
        outcome = [failure_of(each.wait)[0] for each in operations]
        outcome.append(failure_of(lambda: send(job, np.ones(1), 0))[0])
    else:
        call = receive if job.rank else send
        outcome = call(job, np.full(length, 1.0 - job.rank), 1 - job.rank).wait().all()
    job.close()
    return outcome


@pytest.mark.parametrize("length", [SMALL, LARGE])
@pytest.mark.parametrize("hosts", [ONE_HOST, SPREAD])
def test_a_shutdown_finishes_what_has_matched_and_fails_the_rest(hosts, length):
    result = run(leave_at_once, length, hosts=hosts, timeout=50)
    assert result.values == [True, True, [abi.SHUT_DOWN] * 3]


def lose_a_peer(victim):
    """Ranks 0 and 1 pass tensors to and fro until one is killed. Rank 2 waits for a message."""
    job = abi.Session()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    job.value(abi.BARRIER)

    def work():
        if job.rank == 2:
            receive(job, np.zeros(1), ANY_RANK).wait()
        for turn in range(1, 1000):
            sends = turn % 2 == job.rank
            array = np.full(8 << 20, turn * sends, "i2")
            operation = (send if sends else receive)(job, array, 1 - job.rank)
            if turn == 3 and job.rank == victim:
                operation.is_done(2)
                os.kill(os.getpid(), signal.SIGKILL)
            assert (operation.wait() == turn).all()

    return failure_of(work)


@pytest.mark.parametrize(
    ("hosts", "victim"), [(ONE_HOST, 0), (SPREAD, 1), slow(ONE_HOST, 1), slow(SPREAD, 0)]
)
def test_a_dead_peer_fails_sends_and_receives(hosts, victim):
    result = run(lose_a_peer, victim, hosts=hosts, check=False)
    assert len(result.values) == 2, result.output
    for code, text in result.values:
        assert code == abi.FAILED and f"rank {victim} on host" in text, text


def wait_in_vain(call):
    job = abi.Session()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if job.rank == 1:
        return failure_of({"send": send, "receive": receive}[call](job, np.ones(3), 2, tag=5).wait)
    wait_until(lambda: job.library.hvd_session_check(job.handle) != abi.OK, "the stall")
    return None


@pytest.mark.parametrize(
    ("hosts", "call", "name"),
    [
        (ONE_HOST, "send", "send from rank 1 to rank 2 (tag 5)"),
        (SPREAD, "receive", "receive from rank 2 to rank 1 (tag 5)"),
    ],
)
def test_a_message_without_a_partner_is_a_stall(hosts, call, name):
    flags = ["--stall-check-warning-time-seconds=1", "--stall-check-shutdown-time-seconds=2"]
    result = run(wait_in_vain, call, hosts=hosts, flags=flags, check=False)
    code, text = result.values[1]
    assert code == abi.FAILED and f"{name} has waited 2 s for rank 2 on host" in text, text
    assert re.search(rf"rank 1 on host \S+ waits for {re.escape(name)}", result.output)


def miss_each_other():
    job = abi.Session()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    call, name = [(send, "forward.x"), (receive, "backward.x")][job.rank]
    message = call(job, np.ones(3), 1 - job.rank, name=name)
    if job.rank == 0:
        wait_until(message.is_done, "the stall")
    return failure_of(message.wait)


def test_a_polled_message_and_one_of_another_name_are_a_stall():
    flags = ["--stall-check-warning-time-seconds=1", "--stall-check-shutdown-time-seconds=2"]
    result = run(miss_each_other, hosts="localhost:2", flags=flags, check=False)
    for code, text in result.values:
        assert code == abi.FAILED and 'send "forward.x"' in text and 'e "backward.x"' in text, text


def count_sent_bytes(lengths):
    """For each length, what this rank's host has sent while rank 1 sent rank 2 that many bytes."""

    def sent_so_far():
        job.value(abi.BARRIER)
        lines = Path("/proc/net/dev").read_text().splitlines()
        count = next(int(line.split()[9]) for line in lines if line.split()[0] == "eth0:")
        job.value(abi.BARRIER)
        return count

    job, counts = abi.Session(), []
    for length, times in lengths:
        before = sent_so_far()
        for _ in range(times if job.rank else 0):
            call = send if job.rank == 1 else receive
            assert (call(job, np.full(length, job.rank, "u1"), 3 - job.rank).wait() == 1).all()
        counts.append((sent_so_far() - before) / (length * times))
    job.close()
    return counts


@pytest.mark.root
def test_a_tensor_leaves_its_host_once():
    with Cluster(3) as cluster:
        root, sender, receiver = cluster.run(count_sent_bytes, [(32 << 20, 1), (8192, 500)]).values
    # A large tensor goes straight to the other host.
    assert 1 <= sender[0] < 1.02 and root[0] < 0.002 and receiver[0] < 0.01
    # A small one takes the agents' tree, which here leads through the root.
    assert 1 <= sender[1] < 1.05 and 1 <= root[1] < 1.08 and receiver[1] < 0.05
