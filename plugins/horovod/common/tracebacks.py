"""When a job fails, only its cause deserves a traceback. Each survivor gets one line."""

import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from horovod.common.exceptions import HorovodInternalError
from horovod.common.hooks import is_library

# What the frameworks make of a HorovodInternalError that passes through their native code.
_DISGUISES = {"RuntimeError", "UnknownError", "JaxRuntimeError", "XlaRuntimeError"}


def shorten(session: Callable[[], Any]) -> None:
    """Leaves a program's own hook alone, and does nothing if more than warnings are logged."""
    is_verbose = os.environ.get("HOROVOD_LOG_LEVEL", "").lower() in ("trace", "debug", "info")
    if is_verbose or sys.excepthook is not sys.__excepthook__:
        return

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        frames = list(traceback.walk_tb(trace))
        own = [(frame, line) for frame, line in frames if not is_library(frame)]
        is_first = error.__context__ is None or error.__suppress_context__
        in_library = bool(frames) and is_library(frames[-1][0])
        is_ours = kind is HorovodInternalError or (
            kind.__name__ in _DISGUISES and is_first and in_library
        )
        if not (is_ours and own and session().reported_end()):
            return sys.__excepthook__(kind, error, trace)
        try:
            session().check()
        except HorovodInternalError as cause:  # Without the framework's additions.
            error = error if kind is HorovodInternalError else cause
        frame, line = own[-1]
        print(
            f"HorovodInternalError: {error} (at {frame.f_code.co_filename}:{line})", file=sys.stderr
        )

    sys.excepthook = report
