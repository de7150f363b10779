"""What the native extension calls back into."""

import os
import sys
from types import FrameType

from horovod.common import constants
from horovod.common.exceptions import HorovodInternalError, HorovodMemoryError, HorovodMismatchError
from horovod.common.tensors import describe

__all__ = ["caller_location", "describe", "error_for"]

_ERRORS: dict[int, type[Exception]] = {
    constants.INVALID_ARGUMENT: ValueError,
    constants.MISMATCH: HorovodMismatchError,
    constants.UNSUPPORTED: NotImplementedError,
    constants.OUT_OF_MEMORY: HorovodMemoryError,
}
_LIBRARIES = {"horovod", "torch", "tensorflow", "keras", "tf_keras", "jax", "mxnet", "contextlib"}


def error_for(status: int, message: bytes) -> BaseException:
    if status == constants.REMOVED:
        return SystemExit(0)
    return _ERRORS.get(status, HorovodInternalError)(message.decode(errors="replace"))


def is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def caller_location() -> bytes:
    """The file and line of the innermost frame that is neither ours nor a framework's."""
    frame: FrameType = sys._getframe()
    while frame.f_back and is_library(frame):
        frame = frame.f_back
    return os.fsencode(f"{frame.f_code.co_filename}:{frame.f_lineno}")
