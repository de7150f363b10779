"""One rank's call: the function comes on standard input, and its result goes to a descriptor."""

import ctypes
import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from horovod.common.runtime import runtime

# Stands in for the result of a rank that failed after it had heard of the job's end.
TOLD_OF_END = b"told"
_PR_SET_PDEATHSIG = 1
_MAX_BYTES = 2000 << 20  # Protocol Buffers carry it, and stop at 2 GiB.


def command(executable: str | None) -> list[str]:
    return [executable or sys.executable, "-c", f"from {__name__} import main; main()"]


def pack(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None) -> bytes:
    # The search path comes first, since unpickling the function may import the caller's modules.
    call = pickle.dumps(sys.path) + cloudpickle.dumps((func, args, kwargs or {}))
    if len(call) > _MAX_BYTES:
        raise ValueError(f"the function and its arguments take {len(call) >> 20} MiB, of 2000")
    return call


def unpack(result: bytes) -> tuple[int, Any] | None:
    """The rank and its value, or None if the rank ended before it had written all of them."""
    whole = len(result) > 8 and int.from_bytes(result[:8], "little") == len(result) - 8
    return pickle.loads(result[8:]) if whole else None


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    descriptor = int(os.environ.pop("HVD_RESULT_FD"))
    os.set_inheritable(descriptor, False)
    sys.path += [folder for folder in pickle.load(sys.stdin.buffer) if folder not in sys.path]
    func, args, kwargs = pickle.load(sys.stdin.buffer)
    try:
        value = func(*args, **kwargs)
    except BaseException:
        if runtime.session.reported_end():
            os.write(descriptor, TOLD_OF_END)
        raise
    result = cloudpickle.dumps((int(os.environ["HOROVOD_RANK"]), value))
    with open(descriptor, "wb") as output:
        output.write(len(result).to_bytes(8, "little"))
        output.write(result)
