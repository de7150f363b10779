"""Training that survives changes of its hosts: the part that all frameworks share."""

import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from horovod.common import basics, preemption, supervisor
from horovod.common.agreement import fingerprint, on_any_rank
from horovod.common.durable.keeper import Keeper
from horovod.common.exceptions import (
    HorovodChildError,
    HorovodInternalError,
    HorovodMemoryError,
    HorovodMismatchError,
    HostsUpdatedInterrupt,
    StateLostError,
)
from horovod.common.guards.findings import AWAITS_STATE, findings
from horovod.common.runtime import env_flag, is_elastic, runtime
from horovod.common.state import HostUpdateResult, ObjectState, State
from horovod.common.time_summary import time_summary

__all__ = ["HostUpdateResult", "ObjectState", "State", "restart", "run", "run_fn"]

# The launcher sets this for a worker that it adds to a running job.
NEWCOMER = "HVD_NEWCOMER"
_states_in_folder = itertools.count(1)


def restart() -> None:
    """Leaves this generation and joins the next. A worker that is no longer wanted exits with 0."""
    basics.shutdown()
    basics.init_again()


def _can_recover(error: HorovodInternalError) -> bool:
    if isinstance(error, HorovodMismatchError | HorovodMemoryError | HorovodChildError):
        return False  # The same error would come again after a reset.
    if runtime.in_child:
        return False
    if is_elastic():
        return True
    # A static job can restart only if all of its ranks are alive and have come here.
    try:
        on_any_rank("elastic.alive", True)
    except HorovodInternalError:
        return False
    return True


def _attach_folder(state: State) -> None:
    """A program's further states get folders within the first one's."""
    if (folder := os.environ.get("HVD_STATE_DIR")) and not state._keeper and not runtime.in_child:
        number = next(_states_in_folder)
        path = Path(folder).expanduser().absolute()
        state._keeper = Keeper(state, path if number == 1 else path / f"state-{number}", number)


def _synchronize(state: State, needs_sync: bool) -> None:
    if env_flag(NEWCOMER):
        os.environ[AWAITS_STATE] = "1"
    # A survivor may think that hosts were only removed, while another rank needs the state.
    needs_sync, lost = on_any_rank(
        "elastic.needs_sync",
        needs_sync or env_flag(AWAITS_STATE),
        basics.rank() == 0 and env_flag(NEWCOMER),
    )
    if lost:
        raise StateLostError("the last worker that held the job's state was lost while sending it")
    if state._keeper:
        state._keeper.open()
    if not needs_sync:
        return
    with state._overwriting():
        state.sync()
    for name in NEWCOMER, AWAITS_STATE:
        os.environ.pop(name, None)
    findings.is_doubted = False
    if state._keeper:
        state._keeper.has_state = True
    # With --max-restarts, the answer makes the job elastic.
    if supervisor.tell(supervisor.Note.HOLDS_STATE) and is_elastic():
        preemption.leave_on_sigterm()


def _identify(error: BaseException) -> str:
    """By type and place. The text may hold a step's number, or a host's name."""
    places = [(it.f_code.co_name, line) for it, line in traceback.walk_tb(error.__traceback__)]
    return str(fingerprint(type(error).__qualname__, places))


def _run_to_end(train: Callable[[], Any], state: State, reset: Callable[[], None]) -> Any:
    needs_sync, was_reset = True, False
    while True:
        try:
            if was_reset:
                state.on_reset()
            _synchronize(state, needs_sync)
            time_summary.note_progress()
            return train()
        except HorovodInternalError as error:
            if not _can_recover(error):
                raise
            print(f"hvd: going back to the last commit: {error}", file=sys.stderr)
            state.restore()
            needs_sync = True
        except HostsUpdatedInterrupt as interrupt:
            # sync() sends saved values together with the present weights.
            if state._is_spoiled:
                state.restore()
            elif not state._interrupted_commit:
                state._save_commit()
            state._interrupted_commit = False
            needs_sync = not interrupt.skip_sync or bool(state._vaults())
        state._is_spoiled = False
        if state._keeper and preemption.last_wishes.was_signalled:
            state._keeper.flush()
        time_summary.note_reset()
        reset()
        was_reset = True


def run_fn(func: Callable[..., Any], reset: Callable[[], None] = restart) -> Callable[..., Any]:
    """Makes func(state, ...) start again from the last commit after a failure or a resize.

    An adapter whose framework has its own errors turns them into HorovodInternalError in `func`.
    """

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> Any:
        _attach_folder(state)
        try:
            return _run_to_end(lambda: func(state, *args, **kwargs), state, reset)
        except Exception as error:
            if type(error) not in (HorovodInternalError, StateLostError) and not runtime.in_child:
                supervisor.tell(supervisor.Note.RAISED, _identify(error))
            raise
        finally:
            if state._keeper and not runtime.in_child:
                state._keeper.flush()

    return wrapper


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    return run_fn(func)


def _is_programs_answer(error: Exception) -> bool:
    """Whether the program caught a failure, and raised an error of its own in its place."""

    def may_be_failure(each: BaseException | None) -> bool:
        package = type(each).__module__.partition(".")[0]
        return isinstance(each, HorovodInternalError) or package in ("tensorflow", "jax", "jaxlib")

    return may_be_failure(error.__context__) and not may_be_failure(error)


def unwrapping_failures(func: Callable[..., Any]) -> Callable[..., Any]:
    """A graph, or DDP's backward, hides a failed collective inside an error of the framework's."""

    @functools.wraps(func)
    def unwrapping(*args: Any, **kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except (HorovodInternalError, HostsUpdatedInterrupt):
            raise
        except Exception as error:
            if not runtime.session.reported_end() or _is_programs_answer(error):
                raise
            runtime.session.check()  # Raises with the cause, unless a rank left in good order.
            raise HorovodInternalError(str(error)) from error

    return unwrapping
