"""What `hvdctl doctor` runs on the hosts."""

import contextlib
import dataclasses
import fcntl
import os
import platform
import resource
import socket
import statistics
import struct
import subprocess
import threading
import time
from array import array
from importlib import metadata
from pathlib import Path

from horovod.common import basics, network
from horovod.common.constants import ALLREDUCE, GLOBAL_SET_ID, Sum
from horovod.common.objects import allgather_object
from horovod.common.runtime import runtime

_PACKAGES = (
    "numpy",
    "torch",
    "tensorflow",
    "tensorflow-cpu",
    "tensorflow-gpu",
    "keras",
    "jax",
    "mxnet",
)
_SIOCGIFADDR = 0x8915
_PEERS = 32  # In a large list, each host tries this many others.
_CONNECT_SECONDS = 5
_SEND_SECONDS = 0.5
_SMALL_BYTES = 1 << 10
_LARGE_BYTES = [256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]
# A size that takes this long fills the link, so no larger one is tried.
_LONG_SECONDS = 0.05


@dataclasses.dataclass
class Facts:
    versions: dict[str, str]
    time: float
    cores: int
    open_files: int
    locked_bytes: int
    rdma: bool
    gpus: list[str]
    gpu_error: str
    nccl: bool
    transport: network.Transport = network.Transport()  # noqa: RUF009
    fabric: network.Fabric = network.Fabric()  # noqa: RUF009
    has_folder: bool = True  # The one from which hvdctl was started.


@dataclasses.dataclass
class Speed:
    """Of allreduces among all hosts, through the job's transport."""

    small_bytes: int
    small_seconds: float
    large_bytes: int
    bits_sent: float  # By each host, in a second.


@dataclasses.dataclass
class Links:
    interface: str
    address: str
    mtu: int | None
    rated_bits: int | None
    unreached: dict[int, str]  # Why, by rank.
    bits_to_next: float | None
    sum_is_right: bool
    speed: Speed | None = None


def _gpus() -> tuple[list[str], str]:
    """Each GPU as "name, driver", and what NVIDIA's tool complains of."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20)
    except FileNotFoundError:
        return [], ""
    except subprocess.TimeoutExpired:
        return [], "it hangs"
    if answer.returncode:
        return [], (answer.stdout + answer.stderr).strip().partition("\n")[0] or "it says nothing"
    return answer.stdout.splitlines(), ""


def gather_facts(folder: str = ".") -> Facts:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpus, gpu_error = _gpus()
    if gpus:
        versions["the NVIDIA driver"] = gpus[0].rpartition(", ")[2]
    address = own_interface()[1]
    transport, fabric = network.transport(address), network.Fabric()
    if transport.name == "fabric" or transport.rdma_devices:
        fabric = network.fabric(address)
    if transport.name == "fabric" and not fabric.error:
        versions |= {"libfabric": fabric.version, "provider": fabric.provider}
    return Facts(
        versions,
        time.time(),
        cores=len(os.sched_getaffinity(0)),
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        locked_bytes=resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        rdma=any(Path("/sys/class/infiniband").glob("*")),
        gpus=[gpu.rpartition(", ")[0] for gpu in gpus],
        gpu_error=gpu_error,
        nccl=bool(gpus and basics.nccl_built()),
        transport=transport,
        fabric=fabric,
        has_folder=os.path.isdir(folder),
    )


def _interfaces() -> list[tuple[str, str]]:
    """Names and addresses, IPv4 first."""
    found = []
    with socket.socket() as any_socket:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                request = fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                found.append((name, socket.inet_ntoa(request[20:24])))
    with contextlib.suppress(OSError):
        for digits, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            found.append((name, socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))))
    return found


def own_interface() -> tuple[str, str]:
    """The name and address that the agent uses. NCCL_SOCKET_IFNAME may be the user's pattern."""
    interfaces = _interfaces()
    for wanted in os.environ.get("HOROVOD_GLOO_IFACE", "").replace(",", " ").split():
        for name, address in interfaces:
            if name == wanted:
                return name, address
    family, *_, rendezvous = socket.getaddrinfo(os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], 1)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(rendezvous)
        own = route.getsockname()[0]
    return next((it for it in interfaces if it[1] == own), ("a secondary address", own))


def _property(interface: str, name: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return max(int(Path("/sys/class/net", interface, name).read_text()), 0) or None
    return None


def _swallow(listener: socket.socket) -> None:
    """Answers each connection, at its end, with how many bytes came."""
    buffer = bytearray(1 << 20)
    while True:
        with contextlib.suppress(OSError), listener.accept()[0] as peer:
            total = sum(iter(lambda: peer.recv_into(buffer), 0))
            peer.sendall(b"%d" % total)


def _measure(peer: tuple[str, int]) -> float:
    with socket.create_connection(peer, 60) as link:
        start, chunk = time.monotonic(), bytes(1 << 16)
        while time.monotonic() - start < _SEND_SECONDS:
            link.sendall(chunk)
        link.shutdown(socket.SHUT_WR)
        return 8 * int(link.recv(64)) / (time.monotonic() - start)


def _time_allreduce(size: int, repeats: int) -> float:
    """The median, on the slowest host."""
    zeros, times = array("f", bytes(size)), []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        runtime.session.run(ALLREDUCE, zeros, zeros, f"doctor.{size}", GLOBAL_SET_ID, Sum)
        times.append(time.perf_counter() - start)
    return float(max(allgather_object(statistics.median(times[1:]))))


def _measure_transport(hosts: int) -> Speed:
    small_seconds = _time_allreduce(_SMALL_BYTES, 51)
    for size in _LARGE_BYTES:
        if (seconds := _time_allreduce(size, 3)) > _LONG_SECONDS:
            break
    return Speed(_SMALL_BYTES, small_seconds, size, 8 * size * 2 * (hosts - 1) / hosts / seconds)


def try_links() -> Links:
    """Runs in a job that has one rank on each host."""
    # Or small tensors would bypass the transport, and large ones shrink.
    os.environ.update(HVD_PARCEL_BYTES="0", HVD_COMPRESSION="none")
    basics.init()
    rank, size = basics.rank(), basics.size()
    interface, address = own_interface()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    threading.Thread(target=_swallow, args=[listener], daemon=True).start()
    peers = allgather_object(listener.getsockname()[:2])
    unreached = {}
    for other in [(rank + step) % size for step in range(1, min(size, _PEERS + 1))]:
        try:
            socket.create_connection(peers[other], _CONNECT_SECONDS).close()
        except OSError as error:
            unreached[other] = f"{peers[other][0]}: {error.strerror or error}"
    ones = array("i", [1]) * (1 << 16)
    runtime.session.run(ALLREDUCE, ones, ones, "doctor", GLOBAL_SET_ID, Sum)
    following = (rank + 1) % size
    # In turns, or a slow host's own sending would delay its acknowledgements to a healthy one.
    bits, own_turn = None, rank % 2 if following else 2
    for turn in range(3):
        if turn == own_turn and size > 1 and following not in unreached:
            bits = _measure(peers[following])
        allgather_object(None)  # Nobody stops listening before all have measured.
    megabits = _property(interface, "speed")
    rated = megabits and megabits * 10**6
    mtu = _property(interface, "mtu")
    speed = _measure_transport(size) if size > 1 else None
    return Links(interface, address, mtu, rated, unreached, bits, set(ones) == {size}, speed)
