"""Asks the agent's program what would carry CPU tensors between hosts."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

_AGENT = Path(__file__).resolve().parent.parent / "bin/hvd-agent"
_SECONDS = 60


class Transport(NamedTuple):
    name: str = ""  # gloo, tcp, fabric or oneccl.
    rdma_devices: tuple[str, ...] = ()  # Those with an active port.
    error: str = ""
    encrypts: bool = False


class Fabric(NamedTuple):
    version: str = ""  # Empty if libfabric does not load.
    provider: str = ""
    device: str = ""
    is_rdma: bool = False
    error: str = ""


def _ask(*words: str) -> dict[str, str]:
    command = [os.environ.get("HVD_AGENT") or str(_AGENT), *words]
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        return {"error": str(error)}
    return dict(line.partition("=")[::2] for line in answer.stdout.splitlines())


def transport(address: str) -> Transport:
    """The one that a job with this process's environment would use, with rank 0 on `address`."""
    said = _ask("--transport", address)
    devices = tuple(filter(None, said.get("rdma_devices", "").split(",")))
    encrypts = said.get("encrypts") == "1"
    return Transport(said.get("transport", ""), devices, said.get("error", ""), encrypts)


def fabric(address: str) -> Fabric:
    """What HVD_TRANSPORT=fabric would use, for an agent that listens on `address`."""
    said = _ask("--fabric", address)
    return Fabric(
        version=said.get("version", ""),
        provider=said.get("provider", ""),
        device=said.get("device", ""),
        is_rdma=said.get("is_rdma") == "1",
        error=said.get("error", ""),
    )
