"""The states of a DistributedOptimizer's step on one rank, and every transition between them.

Terms:
  pass   One call of backward().
  round  One reduction of the gradients that the ranks have so far (see rounds.py). A step has one
         round of gradients, unless further passes follow that round.
  fence  PyTorch's clipping functions and GradScaler. They change the gradients of the whole step,
         so they wait for all passes of all ranks.

Passes, fences, synchronize() and step() start rounds. Any other access to `.grad` only completes
the rounds that this rank's passes have started, so it can't change what any rank computes.
"""

import enum
from typing import NamedTuple


class Phase(enum.Enum):
    IDLE = enum.auto()  # Between steps.
    CLEARED = enum.auto()  # After zero_grad(). A rank that skips backward may come to a fence.
    ACCUMULATING = enum.auto()  # No gradient has had all its passes, and `.grad` is local.
    BACKWARD = enum.auto()  # A pass is running, and will end with a round.
    IN_FLIGHT = enum.auto()  # This rank has not yet waited for its rounds.
    SHOWN = enum.auto()  # `.grad` holds the result of the rounds so far.
    FENCED = enum.auto()  # Like SHOWN, and no rank was in the middle of its passes.
    ASIDE = enum.auto()  # The shown result is off `.grad`, since autograd is about to add to it.
    AVERAGED = enum.auto()  # All ranks were at a fence. Another pass would average `.grad` anew.
    REDUCED = enum.auto()  # After the last round, which found some rank in step().
    SYNCHRONIZED = enum.auto()  # After the last round, which found all in synchronize().


class Event(enum.Enum):
    GRADIENT_COMING = enum.auto()  # Autograd has computed a gradient, but not yet added it.
    PASS_BEGINS = enum.auto()  # Autograd has added the first gradient of a pass.
    GRADIENT_COMPLETE = enum.auto()  # A gradient has had backward_passes_per_step passes.
    PASS_ENDS = enum.auto()
    ACCESS = enum.auto()  # The program reads or assigns a `.grad`.
    FENCE = enum.auto()
    ALL_AVERAGED = enum.auto()  # The fence found every rank at a fence, and the op is Average.
    ON_SHARES = enum.auto()  # A fence needs a collective, since the gradients are in shares.
    ZERO_GRAD_BEGINS = enum.auto()
    ZERO_GRAD_ENDS = enum.auto()
    SYNCHRONIZE = enum.auto()
    PEER_STEPS = enum.auto()  # synchronize() found another rank in step().
    STEP = enum.auto()
    STEP_AS_IS = enum.auto()  # step() within skip_synchronize(), or before its closure.
    CLOSURE_ENDS = enum.auto()
    STEP_ENDS = enum.auto()
    LOAD = enum.auto()  # load_state_dict().
    RESET = enum.auto()  # A collective failed, the session ended, or the hooks were removed.


class Action(enum.Enum):
    """Each is carried out by the Reducer's method of the same name, which may return an Event."""

    RESET = enum.auto()
    NOTE_MEMORY = enum.auto()
    OPEN_ROUND = enum.auto()
    SEND_ROUND = enum.auto()
    SHOW = enum.auto()
    SET_ASIDE = enum.auto()
    MEET_AT_FENCE = enum.auto()
    MEET_ON_SHARES = enum.auto()
    RESTART_ROUNDS = enum.auto()
    MEET_IN_SYNCHRONIZE = enum.auto()
    MEET_IN_STEP = enum.auto()
    CHECK_UNCHANGED = enum.auto()


class Transition(NamedTuple):
    actions: tuple[Action, ...]
    phase: Phase


P, E, A = Phase, Event, Action

# No round of this step has been opened.
LOCAL = frozenset({P.IDLE, P.CLEARED, P.ACCUMULATING})
# Collectives may be running, or about to.
BUSY = frozenset({P.BACKWARD, P.IN_FLIGHT})
# The ranks have had a round, and have yet to agree that it was the last.
OPEN = BUSY | {P.SHOWN, P.FENCED, P.ASIDE}
# Accesses to `.grad` are reported only in these phases, since reporting slows them down.
WATCHED = BUSY | {P.CLEARED, P.ACCUMULATING, P.SHOWN, P.ASIDE}
# The ranks have agreed that the step has no more rounds.
_FINISHED = frozenset({P.REDUCED, P.SYNCHRONIZED})
# Another pass would begin the step anew.
_CLOSED = _FINISHED | {P.AVERAGED}

# An event changes nothing in a phase that has no row for it here or in _REFUSALS.
# fmt: off
_ROWS = [
    # Event               From                       Actions                   To
    (E.PASS_BEGINS,       {P.IDLE, P.CLEARED},       [A.NOTE_MEMORY],          P.ACCUMULATING),
    (E.PASS_BEGINS,       _CLOSED,                   [A.RESET, A.NOTE_MEMORY], P.ACCUMULATING),
    (E.GRADIENT_COMPLETE, {P.ACCUMULATING},          [A.OPEN_ROUND],           P.BACKWARD),
    (E.PASS_ENDS,         {P.BACKWARD},              [A.SEND_ROUND],           P.IN_FLIGHT),
    # Once a step has had a round, each further pass has a round of its own.
    (E.GRADIENT_COMING,   {P.SHOWN, P.FENCED},       [A.SET_ASIDE],            P.ASIDE),
    (E.PASS_BEGINS,       {P.IN_FLIGHT, P.ASIDE},    [A.OPEN_ROUND],           P.BACKWARD),

    (E.ACCESS,            {P.IN_FLIGHT, P.ASIDE},    [A.SHOW],                 P.SHOWN),
    # The pass ended with an exception, so autograd never reported its end.
    (E.ACCESS,            {P.BACKWARD},              [A.SEND_ROUND, A.SHOW],   P.SHOWN),
    (E.FENCE,             WATCHED,                   [A.MEET_AT_FENCE],        P.FENCED),
    (E.ON_SHARES,         {P.FENCED, P.AVERAGED},    [A.MEET_ON_SHARES],       P.FENCED),
    (E.ALL_AVERAGED,      {P.FENCED},                [A.RESTART_ROUNDS],       P.AVERAGED),

    (E.SYNCHRONIZE,       set(P) - {P.REDUCED},      [A.MEET_IN_SYNCHRONIZE],  P.SYNCHRONIZED),
    (E.PEER_STEPS,        {P.SYNCHRONIZED},          [],                       P.REDUCED),
    (E.STEP,              set(P) - {P.REDUCED},      [A.MEET_IN_STEP],         P.REDUCED),
    (E.STEP,              {P.REDUCED},               [A.CHECK_UNCHANGED],      P.REDUCED),
    (E.STEP_AS_IS,        OPEN | {P.AVERAGED},       [A.MEET_IN_STEP],         P.REDUCED),
    (E.STEP_AS_IS,        _FINISHED,                 [A.CHECK_UNCHANGED],      P.REDUCED),
    (E.CLOSURE_ENDS,      set(P) - _FINISHED,        [A.MEET_IN_STEP],         P.REDUCED),
    (E.CLOSURE_ENDS,      _FINISHED,                 [A.CHECK_UNCHANGED],      P.REDUCED),
    (E.STEP_ENDS,         _CLOSED | {P.CLEARED},     [A.RESET],                P.IDLE),
    # The wrapped optimizer ran a pass of its own.
    (E.STEP_ENDS,         OPEN,                      [A.MEET_IN_STEP],         P.IDLE),

    # One rank may call zero_grad() or load_state_dict() alone, so neither ends an open step.
    (E.ZERO_GRAD_BEGINS,  _CLOSED | {P.CLEARED},     [A.RESET],                P.IDLE),
    (E.ZERO_GRAD_ENDS,    {P.IDLE},                  [],                       P.CLEARED),
    (E.ZERO_GRAD_BEGINS,  {P.SHOWN, P.ASIDE},        [A.SHOW],                 P.FENCED),
    (E.ZERO_GRAD_ENDS,    {P.FENCED},                [],                       P.SHOWN),
    (E.LOAD,              {P.IN_FLIGHT},             [A.SHOW],                 P.SHOWN),
    (E.LOAD,              {P.BACKWARD},              [A.SEND_ROUND, A.SHOW],   P.SHOWN),
    (E.LOAD,              _CLOSED,                   [A.RESET],                P.IDLE),
    (E.LOAD,              {P.ACCUMULATING},          [A.RESET],                P.IDLE),
    (E.RESET,             set(P),                    [A.RESET],                P.IDLE),
]
# fmt: on

_REFUSALS = [
    (
        E.ZERO_GRAD_BEGINS,
        BUSY | {P.ACCUMULATING},
        "optimizer.zero_grad() was called after loss.backward() but before optimizer.step() or "
        "optimizer.synchronize(), while gradients are being reduced.",
    ),
    (
        E.PASS_BEGINS,
        {P.SHOWN, P.FENCED},
        "A backward pass added to a gradient that was already reduced, and the parameter's hooks "
        "did not announce it. Call optimizer.synchronize() before that pass.",
    ),
]

TRANSITIONS = {
    (phase, event): Transition(tuple(actions), target)
    for event, phases, actions, target in _ROWS
    for phase in phases
}
REFUSALS = {(phase, event): message for event, phases, message in _REFUSALS for phase in phases}
