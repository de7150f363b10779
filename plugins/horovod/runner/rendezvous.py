"""What a driver needs to make a job of processes that some other system starts."""

import contextlib
import ipaddress
import json
import os
import queue
import secrets
import socket
import subprocess
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from horovod.runner.hvdrun import PROGRAMS


class Seat(NamedTuple):
    """Where one worker runs."""

    host: str
    gpus: Sequence[str] = ()


def place(workers: Mapping[int, Seat]) -> dict[int, dict[str, str]]:
    """Each worker's own variables. Ranks follow the workers' numbers."""
    answer = subprocess.run(
        [PROGRAMS / "hvdrun", "--place"],
        input=json.dumps(_as_slots(workers)),
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    )
    return variables_by_worker(json.loads(answer.stdout))


def _as_slots(workers: Mapping[int, Seat]) -> dict[str, Any]:
    return {
        "slots": [
            {"worker": worker, "host": host, "gpus": list(gpus)}
            for worker, (host, gpus) in workers.items()
        ]
    }


def variables_by_worker(placements: Mapping[str, Any]) -> dict[int, dict[str, str]]:
    """Unpacks a Placements message of proto/driver.proto."""
    return {each["worker"]: each["variables"] for each in placements["placements"]}


def interface_variables(names: Iterable[str] | str | None) -> dict[str, str]:
    listed = names if isinstance(names, str) else ",".join(sorted(names or ()))
    return {"HOROVOD_GLOO_IFACE": listed, "NCCL_SOCKET_IFNAME": listed} if listed else {}


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback


def _listening_address(address: str) -> str:
    return address if is_loopback(address) else "::"


def _new_job() -> dict[str, str]:
    return {"HVD_JOB_ID": f"python-{secrets.token_hex(8)}", "HVD_JOB_TOKEN": secrets.token_hex(32)}


def _meeting_variables(address: str, port: str, elastic: bool) -> dict[str, str]:
    return {
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": port,
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_ELASTIC": str(int(elastic)),
    }


class Steering:
    """An elastic job's rendezvous, with hvdrun's policy to decide for the job, until it is closed.

    Workers reach this machine at `address`, and all need `variables`. proto/driver.proto explains
    `setup`, the events and the orders.
    """

    def __init__(self, address: str, **setup: float | None) -> None:
        job = _new_job()
        self._process = subprocess.Popen(
            [PROGRAMS / "hvdrun", "--steer"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True).start()
        identity = {"job": job["HVD_JOB_ID"], "token": job["HVD_JOB_TOKEN"]}
        self.tell(setup=identity | {"listen_on": _listening_address(address)} | setup)
        self.variables = job | _meeting_variables(address, str(self._next()["port"]), elastic=True)

    def tell(self, **event: Any) -> None:
        assert self._process.stdin
        # If the job is already over, its outcome is among the orders.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(event).encode() + b"\n")
            self._process.stdin.flush()

    def offer(self, workers: Mapping[int, Seat]) -> None:
        self.tell(offered=_as_slots(workers))

    def orders(self) -> Iterator[dict[str, Any]]:
        """Those that have come so far."""
        while not self._lines.empty():
            yield self._next()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def _next(self) -> dict[str, Any]:
        if line := self._lines.get():
            return json.loads(line)
        raise RuntimeError(f"the rendezvous exited with code {self._process.wait()}")

    def _listen(self, lines: IO[bytes]) -> None:
        with lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(b"")


class Rendezvous:
    """Serves one job from this machine, which workers reach at `address`, until it is closed.

    `variables` are for every worker. `policy` holds the variables that make the job elastic, for a
    caller that takes all decisions itself; Steering takes them as hvdrun does.
    """

    def __init__(self, address: str, policy: Mapping[str, str] | None = None) -> None:
        job = _new_job()
        where = {
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": _listening_address(address),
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
        self.variables = job | _meeting_variables(address, self._await_answer(), bool(policy))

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
