"""Records the TCP traffic between the machines of a Cluster, at its bridge."""

import collections
import concurrent.futures
import contextlib
import ctypes
import socket
import struct

CLONE_NEWNET = 0x40000000
ETH_P_ALL, ETH_P_IP = 0x0003, 0x0800
SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 33, 263, 6
SYN = 0x02
SSH_PORT = 22
CHANGE_CIPHER_SPEC, HANDSHAKE, ENCRYPTED = 20, 22, 23
SERVER_HELLO = 2
CHOSEN_VERSION_1_3 = bytes.fromhex("002b00020304")


class Capture:
    """The kernel keeps the packets until streams() is called."""

    def __init__(self, cluster):
        # On a thread that then ends, because it has entered the head's namespace.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            self._socket = thread.submit(self._open, cluster.head.sshd.pid).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    @staticmethod
    def _open(pid):
        with open(f"/proc/{pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ETH_P_ALL))
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 29)
        tap.setblocking(False)
        return tap

    def streams(self):
        """The bytes of each direction of each connection, by (source, port, target, port)."""
        starts, streams = {}, collections.defaultdict(bytearray)
        for ip in self._packets():
            tcp = ip[4 * (ip[0] & 15) : int.from_bytes(ip[2:4], "big") or None]
            source, target, sequence = struct.unpack_from("!HHI", tcp)
            key = socket.inet_ntoa(ip[12:16]), source, socket.inet_ntoa(ip[16:20]), target
            if tcp[13] & SYN:
                starts[key] = sequence + 1
            elif payload := tcp[4 * (tcp[12] >> 4) :]:
                # The bridge shows a packet at each of its ports, and TCP may repeat one.
                stream, offset = streams[key], (sequence - starts.setdefault(key, sequence)) % 2**32
                stream.extend(bytes(max(offset - len(stream), 0)))
                stream[offset : offset + len(payload)] = payload
        _, dropped = struct.unpack("II", self._socket.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        assert dropped == 0, f"the capture has missed {dropped} packets"
        return streams

    def _packets(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                ip, (_, protocol, *_) = self._socket.recvfrom(1 << 18)
                if protocol == ETH_P_IP and ip[9] == socket.IPPROTO_TCP:
                    yield ip


def without_ssh(streams):
    return {key: data for key, data in streams.items() if SSH_PORT not in (key[1], key[3])}


def is_tls_1_3(stream):
    """Whether this direction of a connection is one hello, and then only encrypted records."""
    kinds, at = [], 0
    while at + 5 <= len(stream):
        kinds.append(stream[at])
        at += 5 + int.from_bytes(stream[at + 3 : at + 5], "big")
    if kinds[:1] != [HANDSHAKE] or not set(kinds[1:]) <= {CHANGE_CIPHER_SPEC, ENCRYPTED}:
        return False
    hello = stream[5 : 5 + int.from_bytes(stream[3:5], "big")]
    return hello[0] != SERVER_HELLO or CHOSEN_VERSION_1_3 in hello
