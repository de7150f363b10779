"""A real agent, whose ranks and neighbours send it malformed data."""

import contextlib
import mmap
import os
import random
import re
import select
import socket
import struct
import subprocess
import time

import numpy as np
import pytest

from harness import abi, start

# A ByteRing: two padded counters, then its bytes. A RankBlock ends with two rings.
RING_BYTES = 256 + (64 << 10)


def encode(value):
    """As proto/wire.h does: a list is a sequence, and a tuple is a record."""
    if isinstance(value, tuple):
        return b"".join(map(encode, value))
    if isinstance(value, list):
        return encode(len(value)) + encode(tuple(value))
    if isinstance(value, str):
        return encode(len(value)) + value.encode()
    rest, data = value << 1 ^ value >> 63, b""
    while rest >= 0x80:
        rest, data = rest >> 7, data + bytes([rest & 0x7F | 0x80])
    return data + bytes([rest])


def hello(protocol=6, **variables):
    settings = [("HOROVOD_LOG_LEVEL", "info"), *variables.items()]
    return encode((protocol, "job", "", "", "host", "", 0, "", 0, 1, 0, [0], settings))


def item(name, kind, tensors=(), rows=(), values=(), process_set=0):
    signature = kind, abi.SUM, 0, 0, 0, 0, 0, list(tensors), list(values), 0, 0
    return encode((0, (process_set, name, 1, signature), list(rows)))


def with_parcel(record, parcel):
    return encode(8) + record[1:] + encode((0, parcel))


RECORDS = [
    item("a", abi.ALLREDUCE, [(10, [3, 5]), (8, [7])]),
    item("g", abi.ALLGATHER, [(5, [1, 2])], rows=[4]),
    item("b", abi.BROADCAST, [(0, [9])]),
    item("t", abi.ALLTOALL, [(11, [1])], rows=[2]),
    item("r", abi.REDUCESCATTER, [(13, [2, 2])]),
    item("join.noname", abi.JOIN),
    item("process_set", abi.ADD, values=[0]),
    item("process_set", abi.REMOVE, values=[1]),
    with_parcel(item("p", abi.ALLREDUCE, [(8, [4])]), "0123456789abcdef"),
    with_parcel(item("q", abi.ALLTOALL, [(11, [1])], rows=[2]), "0123456789abcdef"),
    encode((3, 0, "a", "train.py:1", 0, -1)),
    encode((3, 0, "receive", "train.py:2", 1, 5)),
    item("find_pair", 9, values=[0, 0]),
    encode((9, 0, 1, "\x04\x00")),  # Mail, with a withdrawal.
]


def garble(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([0, 0, 1, 1, 2])):
        at = generator.randrange(len(data))
        data[at : at + 1] = generator.choice(
            [
                bytes([generator.randrange(32)]),
                generator.randbytes(1),
                encode(1 << 39),
                b"\xff" * 10,
            ]
        )
    return bytes(data)


class Agent:
    def __init__(self, folder):
        self._log = folder / "log"
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
            self._log.open("w") as log,
        ):
            listener.bind("")
            listener.listen()
            self._address, fd = listener.getsockname(), listener.fileno()
            command = [abi.PACKAGE / "bin/hvd-agent", "--listen-fd", str(fd), "--supervised"]
            self.process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.PIPE, stderr=log, pass_fds=[fd]
            )

    @contextlib.contextmanager
    def call(self, greeting):
        """Gives the connection, the agent's answer and the descriptors that came with it."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(self._address)
            connection.send(greeting)
            assert select.select([connection], [], [], 60)[0], "the agent hangs"
            answer, fds, _, _ = socket.recv_fds(connection, 1 << 16, 3)
            yield connection, answer, fds
            for fd in fds:
                os.close(fd)

    def end(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0
        return self._log.read_text(errors="replace")


@pytest.fixture
def agent(tmp_path):
    started = Agent(tmp_path)
    yield started
    started.process.kill()
    started.process.wait()


def test_a_bad_hello_is_refused_with_its_reason(agent):
    for greeting, reason in [
        (hello(protocol=99), b"speaks protocol 99"),
        (hello()[:-3], b"malformed hello"),
        (hello(HOROVOD_FUSION_THRESHOLD="64MB"), b'HOROVOD_FUSION_THRESHOLD is "64MB"'),
        (hello(HOROVOD_STALL_CHECK_TIME_SECONDS="nan"), b"must be a number of seconds"),
    ]:
        with agent.call(greeting) as (_, answer, fds):
            assert reason in answer and not fds
    with agent.call(hello()) as (_, _, fds):
        assert len(fds) == 3
    generator = random.Random(0)
    for _ in range(300):
        # Without the stray byte, a garbled hello could be valid, and wait for more ranks.
        with agent.call(garble(hello(), generator) + b"\x80") as (_, answer, _):
            assert answer
    agent.end()


@pytest.mark.parametrize("exchange", ["0", "1"])
def test_garbage_in_shared_memory_fails_the_generation_with_a_cause(agent, exchange):
    rounds = 150
    for seed in range(rounds):
        generator = random.Random(seed)
        with agent.call(hello(HVD_FORCE_EXCHANGE=exchange)) as (
            connection,
            _,
            (segment, signal, _),
        ):
            (windows,) = socket.recv_fds(connection, 16, 1)[1]
            with mmap.mmap(windows, 0) as memory:  # The plans and the counters.
                memory[: 5 << 18] = generator.randbytes(1 << 10) * (5 << 8)
            os.close(windows)
            records = [garble(generator.choice(RECORDS), generator) for _ in range(8)]
            # An empty record is malformed, so the last one ends the generation if no other has.
            data = b"".join(struct.pack("I", len(each)) + each for each in [*records, b""])
            with mmap.mmap(segment, 0) as memory:
                ring = len(memory) - 2 * RING_BYTES
                memory[ring + 256 : ring + 256 + len(data)] = data
                written = len(data) if seed % 10 else generator.getrandbits(64)
                memory[ring : ring + 8] = struct.pack("Q", written)
            os.eventfd_write(signal, 1)
            connection.settimeout(60)
            while connection.recv(16):
                pass
    causes = re.findall(r"generation \d+ has failed: (.*)", agent.end())
    assert len(causes) == rounds and all("host host" in cause for cause in causes)


def reduce_until_told(folder):
    job = abi.Session()
    print("running")
    while not job.run(abi.ALLREDUCE, np.array([os.path.exists(folder / "stop")]))[0]:
        assert (job.run(abi.ALLREDUCE, np.ones(50_000, np.float32)) == 2).all()
        time.sleep(0.01)
    job.close()


def test_strangers_at_an_agents_ports_do_no_harm(tmp_path):
    generator = random.Random(0)
    with start(reduce_until_told, tmp_path, hosts="localhost:1,127.0.0.1:1") as job:
        job.wait_for_output("running", 2)
        listing = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True).stdout
        ours = [f"pid={pid}," for pid in job.pids("hvd-agent")]
        places = [line.split()[3] for line in listing.splitlines() if any(x in line for x in ours)]
        assert len(places) >= 2 and all(place.startswith("127.") for place in places)
        for place in places:
            address, port = place.split(":")
            # The packed greeting claims to be from host 1 of generation 1, but has a wrong proof.
            for junk in (b"", struct.pack("qq64s", 1, 1, b"0" * 64), generator.randbytes(5000)):
                with (
                    contextlib.suppress(ConnectionError),
                    socket.create_connection((address, port)) as it,
                ):
                    it.sendall(junk)
        time.sleep(0.5)  # Two of the agents' ticks, in which they could act on the junk.
        (tmp_path / "stop").touch()
        job.wait()
