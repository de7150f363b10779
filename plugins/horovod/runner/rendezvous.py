"""What a driver needs to make a job of processes that some other system starts."""

import collections
import ipaddress
import os
import queue
import secrets
import socket
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from horovod.runner.hvdrun import PROGRAMS


class Seat(NamedTuple):
    host: str
    gpus: Sequence[str] = ()


def place(workers: Mapping[int, Seat]) -> dict[int, dict[str, str]]:
    """Each worker's own variables. Ranks follow the workers' numbers."""
    # Programs pick their GPU by local rank, so each must see all of the job's on its host.
    visible: dict[str, dict[str, None]] = collections.defaultdict(dict)
    local_sizes: collections.Counter[str] = collections.Counter()
    cross_sizes: collections.Counter[int] = collections.Counter()
    seats = []
    for worker, (host, gpus) in sorted(workers.items()):
        visible[host].update(dict.fromkeys(gpus))
        local_rank = local_sizes[host]
        seats.append((worker, host, local_rank, cross_sizes[local_rank]))
        local_sizes[host] += 1
        cross_sizes[local_rank] += 1
    return {
        worker: {
            "HVD_WORKER_ID": str(worker),
            "HOROVOD_HOSTNAME": host,
            "HOROVOD_RANK": str(rank),
            "HOROVOD_SIZE": str(len(workers)),
            "HOROVOD_LOCAL_RANK": str(local_rank),
            "HOROVOD_LOCAL_SIZE": str(local_sizes[host]),
            "HOROVOD_CROSS_RANK": str(cross_rank),
            "HOROVOD_CROSS_SIZE": str(cross_sizes[local_rank]),
        }
        | ({"CUDA_VISIBLE_DEVICES": ",".join(visible[host])} if visible[host] else {})
        for rank, (worker, host, local_rank, cross_rank) in enumerate(seats)
    }


def interface_variables(names: Iterable[str] | str | None) -> dict[str, str]:
    listed = names if isinstance(names, str) else ",".join(sorted(names or ()))
    return {"HOROVOD_GLOO_IFACE": listed, "NCCL_SOCKET_IFNAME": listed} if listed else {}


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback


class Rendezvous:
    """Serves one job from this machine, which workers reach at `address`, until it is closed.

    `policy` holds the variables that make the job elastic. `variables` are for every worker.
    """

    def __init__(self, address: str, policy: Mapping[str, str] | None = None) -> None:
        job = {
            "HVD_JOB_ID": f"python-{secrets.token_hex(8)}",
            "HVD_JOB_TOKEN": secrets.token_hex(32),
        }
        where = {
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": address if is_loopback(address) else "::",
            "HOROVOD_GLOO_RENDEZVOUS_PORT": "0",
        }
        self._server = subprocess.Popen(
            [PROGRAMS / "hvd-agent", "--serve-job"],
            env={**os.environ, **job, **where, **(policy or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._answers: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.lost: set[int] = set()  # Workers that their agents have given up.
        self.abandoned = ""  # Why an elastic job can't go on.
        threading.Thread(target=self._listen, args=[self._server.stdout], daemon=True).start()
        self.variables = job | {
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
            "HOROVOD_GLOO_RENDEZVOUS_PORT": self._await_answer(),
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_ELASTIC": "1" if policy else "0",
        }

    def add(self, workers: Iterable[int]) -> None:
        """The first call names an elastic job's first workers. Numbers only grow."""
        self._order("add " + " ".join(map(str, workers)))

    def fail(self, worker: int, cause: str) -> None:
        self._order(f"fail {worker} {' '.join(cause.split())}")

    def finish(self) -> None:
        """Workers that wait for a generation, or come to, exit with 0."""
        self._order("finish")

    def close(self) -> None:
        self._server.kill()
        self._server.wait()
        assert self._server.stdin
        self._server.stdin.close()

    def _order(self, line: str) -> None:
        assert self._server.stdin
        self._server.stdin.write(f"{line}\n".encode())
        self._await_answer()

    def _await_answer(self) -> str:
        if answer := self._answers.get():
            return answer
        raise RuntimeError(f"the rendezvous exited with code {self._server.wait()}")

    def _listen(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            word, _, rest = line.decode(errors="replace").strip().partition(" ")
            if word == "lost":
                self.lost.add(int(rest))
            elif word == "abandoned":
                self.abandoned = rest
            else:
                self._answers.put(word)
        self._answers.put("")
