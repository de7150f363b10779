"""Notes to hvdrun, through this host's supervisor. See launcher/supervisor/notes.h."""

import contextlib
import enum
import os
import socket

_MAX_PACKET_BYTES = 192 << 10


class Note(enum.Enum):
    """proto/supervisor.proto explains these."""

    HOLDS_STATE = enum.auto()
    SPARE_READY = enum.auto()
    RAISED = enum.auto()
    SLOW_RANK = enum.auto()
    SLOW_HOST = enum.auto()
    LAST_LINE = enum.auto()


def tell(note: Note, text: str = "") -> bool:
    """Sets the variables that the supervisor answers with. Returns whether one has answered."""
    if not (address := os.environ.get("HVD_SUPERVISOR")):
        return False
    name, worker = address.split()
    answer = b""
    # A rank in a container of its own, or one whose launcher has died, reaches no supervisor.
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(None)
        link.connect("\0" + name)
        link.send(f"{worker} {note.name} {text}".encode())
        answer = link.recv(_MAX_PACKET_BYTES)
    for entry in filter(None, answer[1:].split(b"\0")):
        variable, _, value = entry.partition(b"=")
        os.environb[variable] = value
    return bool(answer)


def wait_for_slot() -> None:
    """A spare stays in here until it gets a rank's variables."""
    if "HVD_SPARE" not in os.environ:
        return
    if not tell(Note.SPARE_READY):
        raise SystemExit("hvd: this spare has lost its supervisor")
    del os.environ["HVD_SPARE"]
