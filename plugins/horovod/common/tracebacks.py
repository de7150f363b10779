"""When a job fails, only its cause deserves a traceback. Each survivor gets one line."""

import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from horovod.common.exceptions import HorovodInternalError
from horovod.common.hooks import is_library


def _cause_behind(error: BaseException, session: Any) -> BaseException | None:
    """The job's failure, if that is all that `error` is."""
    if not session.reported_end():
        return None
    if type(error) is HorovodInternalError:
        return error
    try:
        session.check()
    except HorovodInternalError as cause:
        # A framework's native code passes on only the text, in an error of its own.
        is_first = error.__context__ is None or error.__suppress_context__
        return cause if is_first and str(cause) in str(error) else None
    return None


def shorten(session: Callable[[], Any]) -> None:
    """Leaves a program's own hook alone, and does nothing if more than warnings are logged."""
    is_verbose = os.environ.get("HOROVOD_LOG_LEVEL", "").lower() in ("trace", "debug", "info")
    if is_verbose or sys.excepthook is not sys.__excepthook__:
        return

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        own = [(frame, line) for frame, line in traceback.walk_tb(trace) if not is_library(frame)]
        if not own or not (cause := _cause_behind(error, session())):
            return sys.__excepthook__(kind, error, trace)
        frame, line = own[-1]
        print(
            f"HorovodInternalError: {cause} (at {frame.f_code.co_filename}:{line})", file=sys.stderr
        )

    sys.excepthook = report
