"""Reduces an optimizer's gradients while backward runs.

The Reducer turns autograd's hooks, accesses to `.grad` and the optimizer's calls into the events of
step_states.py, and carries out the actions that the table gives.
"""

import gc
import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from horovod.common.constants import Average, Sum
from horovod.common.exceptions import HorovodInternalError, HorovodMismatchError
from horovod.common.runtime import runtime
from horovod.torch import grad_guard
from horovod.torch.buckets import Bucket, Layout, Settings, Slot
from horovod.torch.compiler import never_compiled
from horovod.torch.grad_guard import Reader, add_hook, raw_grad
from horovod.torch.grad_memory import GradientMemory
from horovod.torch.guard import watch_of
from horovod.torch.notes import Flag
from horovod.torch.roster import Roster
from horovod.torch.rounds import Rounds
from horovod.torch.step_states import (
    BUSY,
    LOCAL,
    OPEN,
    REFUSALS,
    TRANSITIONS,
    WATCHED,
    Event,
    Phase,
)
from horovod.torch.streams import refuse_capture

OUTSIDE_GRAPHS = (
    "Capture the model with torch.cuda.make_graphed_callables(), and call backward() and step() "
    "outside the graph."
)
_reducers: "weakref.WeakSet[Reducer]" = weakref.WeakSet()
_current_graph_task = torch._C._current_graph_task_id
_NO_GRAPH_TASK = -1
_REMOVED = "removed:"
_requires_grad = operator.attrgetter("requires_grad")


class Reducer:
    """Without a roster it only follows the phases, which serves a rank that steps alone."""

    def __init__(
        self,
        roster: Roster | None,
        settings: Settings,
        passes_per_step: int,
        make_rounds: Callable[[Layout, Settings, GradientMemory], Rounds] = Rounds,
    ) -> None:
        self.phase = Phase.IDLE
        self.passes_per_step = passes_per_step
        self._roster = roster
        self._settings = settings
        self._memory = GradientMemory(_all_parameters)
        self._layout = Layout([], settings.groups)
        self._make_rounds = make_rounds
        self._rounds = make_rounds(self._layout, settings, self._memory)
        self._parameter_ids: set[int] = set()
        self._classes: set[type] = set()
        self._layout_is_outdated = False  # The roster changed after the step's first round.
        self._is_first_step_of_session = True
        self._after_hooks: dict[Slot, RemovableHandle] = {}
        self._before_hooks: dict[Slot, RemovableHandle] = {}
        # Autograd runs the hooks of the CPU and of each GPU on different threads.
        self._lock = threading.RLock()
        self._training_thread = threading.get_ident()
        self._graph_task: int | None = None  # Autograd's number for the running pass.
        self._first_parameter: Tensor | None = None  # Of the latest pass.
        self._complete_buckets: list[Bucket] = []
        # Whether _take_gradient() would only count the next gradient, which the hook does faster.
        self._only_counts = False
        _reducers.add(self)

    @property
    def tag(self) -> str:
        return self._layout.tag

    @never_compiled
    def follow_roster(self) -> None:
        if self._roster is not None and self._roster.has_changed():
            self._layout_is_outdated = True
        if self._layout_is_outdated and self.phase in LOCAL:
            self._lay_out()

    def present_layout(self) -> Layout:
        """That of the step under way, or else of the next."""
        self.follow_roster()
        if self._is_first_step_of_session and self.phase in LOCAL:
            self._lay_out()
        return self._layout

    def detach(self) -> None:
        self._remove_hooks(list(self._after_hooks))
        self.handle(Event.RESET)

    def set_passes_per_step(self, passes: int) -> None:
        if self.phase in BUSY:
            raise AssertionError(
                "backward_passes_per_step can't change while reductions are in flight"
            )
        self.passes_per_step = passes

    def before_zero_grad(self) -> None:
        self.handle(Event.ZERO_GRAD_BEGINS)
        if not self._after_hooks and all(rival.phase not in OPEN for rival in self._rivals()):
            self._attach()

    def before_load(self) -> None:
        try:
            if self.phase in OPEN:
                runtime.session.check()
            self.handle(Event.LOAD)
        except HorovodMismatchError:
            raise
        except HorovodInternalError:  # An elastic job is restoring its last commit.
            self.handle(Event.RESET)

    @never_compiled
    def after_update(self) -> None:
        if self._layout.watch:
            self._layout.watch.after_update()

    def forget_session(self) -> None:
        self.handle(Event.RESET)
        self._is_first_step_of_session = True
        for slot in self._layout.slots:
            slot.sparse_dim = 0  # The ranks that join the next session would not know it.

    @never_compiled
    def handle(self, event: Event) -> None:
        if message := REFUSALS.get((self.phase, event)):
            raise AssertionError(message)
        if (transition := TRANSITIONS.get((self.phase, event))) is None:
            return
        try:
            outcomes = [getattr(self, f"_{action.name.lower()}")() for action in transition.actions]
        except BaseException:
            self._reset()
            self._enter(Phase.IDLE)
            raise
        self._enter(transition.phase)
        for outcome in filter(None, outcomes):
            self.handle(outcome)

    def _enter(self, phase: Phase) -> None:
        self.phase, self._only_counts = phase, False
        if phase not in (Phase.ACCUMULATING, Phase.BACKWARD):
            self._graph_task = None
        # A GPU's hooks, which can also come here, run on a thread of autograd's.
        if phase in (Phase.IDLE, Phase.CLEARED) and _current_graph_task() == _NO_GRAPH_TASK:
            self._training_thread = threading.get_ident()
        if phase in WATCHED:
            grad_guard.watch(self, self._classes)
        else:
            grad_guard.unwatch(self)

    # Where events come from.

    def before_access(self, parameter: Tensor, reader: Reader) -> None:
        if id(parameter) not in self._parameter_ids:
            return
        if reader is not Reader.OTHER:
            self.handle(Event.FENCE)
        # Another thread may be reading while backward still runs.
        elif (self.phase, Event.ACCESS) in TRANSITIONS and (
            threading.get_ident() == self._training_thread
        ):
            self.handle(Event.ACCESS)

    def _make_hook(self, slot: Slot) -> Callable[[Tensor], None]:
        def on_gradient(parameter: Tensor) -> None:
            bucket = slot.bucket
            if self._only_counts and bucket is not None and bucket.missing > 1 and not slot.passes:
                slot.passes = 1
                bucket.missing -= 1
                if bucket.on_gpu:
                    bucket.note_stream()
            else:
                with self._lock:
                    self._take_gradient(slot)

        return on_gradient

    def _take_gradient(self, slot: Slot) -> None:
        if slot.passes >= self.passes_per_step:
            raise AssertionError(
                f"The gradient of {slot.name} was computed more than backward_passes_per_step "
                f"({self.passes_per_step}) times before step(). Increase "
                "backward_passes_per_step to accumulate gradients locally."
            )
        if self._graph_task != _current_graph_task():
            self._begin_pass(slot.parameter)
        # A bucket goes one hook after its last gradient's. Until then autograd itself holds that
        # gradient's memory, and the program's own hooks may still change it.
        if self._complete_buckets:
            self._send_complete_buckets()
        if (bucket := slot.bucket) is None:
            return
        if bucket.on_gpu:
            bucket.note_stream()
        self._rounds.arrived.add(slot)
        slot.passes += 1
        if slot.passes == self.passes_per_step:
            if self.phase is not Phase.BACKWARD:
                self.handle(Event.GRADIENT_COMPLETE)
            bucket.missing -= 1
            if bucket.missing == 0:
                self._complete_buckets.append(bucket)
            elif bucket.missing < 0:
                raise AssertionError(f"A parameter of {bucket.name} thawed during backward.")
        self._only_counts = (
            self.passes_per_step == 1
            and self._layout.is_on_one_device
            and not self._rounds.needs_arrivals
            and not self._complete_buckets
        )

    @never_compiled
    def _begin_pass(self, parameter: Tensor) -> None:
        self._lay_out_for_session()
        if parameter.is_cpu:  # A GPU's hooks run on a thread of autograd's.
            self._training_thread = threading.get_ident()
        self._first_parameter = parameter
        self.handle(Event.PASS_BEGINS)
        self._graph_task = _current_graph_task()
        self._await_end_of_pass()

    def _await_end_of_pass(self) -> None:
        if _current_graph_task() != _NO_GRAPH_TASK:  # Compiled autograd has no callbacks.
            torch.autograd.Variable._execution_engine.queue_callback(self._end_graph_task)

    @never_compiled
    def _end_graph_task(self) -> None:
        """A reentrant checkpoint runs backward() inside a node of the pass, which then goes on."""
        enclosing_node = torch._C._current_autograd_node()
        if enclosing_node is None:
            with self._lock:
                self.handle(Event.PASS_ENDS)
            return

        def after_node(*_: Any) -> None:
            handle.remove()
            self._await_end_of_pass()

        handle = enclosing_node.register_hook(after_node)

    @never_compiled
    def _send_complete_buckets(self) -> None:
        while self._complete_buckets:
            self._rounds.send_bucket(self._complete_buckets.pop())

    # The actions of step_states.Action.

    def _reset(self) -> None:
        self._rounds.drop()
        self._rounds = self._make_rounds(self._layout, self._settings, self._memory)
        self._complete_buckets.clear()
        self._forget_passes()

    def _note_memory(self) -> None:
        self._memory.note_given(self._layout.parameters, self._first_parameter)

    def _open_round(self) -> None:
        refuse_capture("A backward pass whose gradients hvd reduces", OUTSIDE_GRAPHS)
        self._require_own_names()
        self._memory.exclude_overlaps()
        must_wait = self._memory.found_overlaps  # Such gradients are final only with the pass.
        for bucket in self._layout.buckets:
            bucket.missing = sum(map(_requires_grad, bucket.parameters)) + must_wait
        self._rounds.open()

    def _send_round(self) -> None:
        self._complete_buckets.clear()
        self._rounds.send(Flag.AFTER_PASS)
        limit = self.passes_per_step
        self._rounds.set_aside([slot for slot in self._layout.slots if slot.passes < limit])

    def _show(self) -> None:
        self._rounds.settle()
        self._rounds.writes.remember()
        self._allow_more_passes()

    def _set_aside(self) -> None:
        self._rounds.set_aside(self._layout.slots)

    def _meet_at_fence(self, flag: Flag = Flag.AT_FENCE) -> Event | None:
        self._prepare_to_meet()
        notes = self._rounds.meet(flag, idle=self.phase is Phase.AVERAGED)
        if notes.any_rank(Flag.IN_SYNCHRONIZE, Flag.IN_STEP):
            self._rounds.writes.remember()
        else:
            self._rounds.writes.hand_over_unmeasured()
            all_stop_here = flag is Flag.ON_SHARES or not notes.any_rank(Flag.ON_SHARES)
            if self._settings.op == Average and all_stop_here:
                return Event.ALL_AVERAGED
        self._allow_more_passes()
        return None

    def _meet_on_shares(self) -> Event | None:
        return self._meet_at_fence(Flag.ON_SHARES)

    def _restart_rounds(self) -> None:
        self._rounds.restart()
        self._forget_passes()

    def _meet_in_synchronize(self) -> Event | None:
        if not self._meet_at_end(Flag.IN_SYNCHRONIZE):
            return None
        self._rounds.writes.remember()
        return Event.PEER_STEPS

    def _meet_in_step(self) -> None:
        self._meet_at_end(Flag.IN_STEP)

    def _check_unchanged(self) -> None:
        self._rounds.writes.require_unchanged()

    # What the actions share.

    def _prepare_to_meet(self) -> None:
        refuse_capture("The reduction of a DistributedOptimizer's gradients", OUTSIDE_GRAPHS)
        if not self._after_hooks:
            self._require_unsummed()
        self._lay_out_for_session()
        if not self._after_hooks:
            self._attach()
        self._require_own_names()
        self._complete_buckets.clear()
        if self.phase is Phase.SYNCHRONIZED:
            self._reset()
        if self.phase in (Phase.IDLE, Phase.CLEARED, Phase.SYNCHRONIZED):
            self._memory.note_given(self._layout.parameters)
        if self.phase not in OPEN:
            self._memory.exclude_overlaps()

    def _meet_at_end(self, flag: Flag) -> bool:
        """Returns whether some rank goes straight on to apply the gradients."""
        some_rank_steps = False
        if self._layout.slots:
            self._prepare_to_meet()
            try:
                notes = self._rounds.meet(flag, idle=self.phase is Phase.AVERAGED)
            except AssertionError:  # Perhaps on this rank alone, and all must count the same steps.
                self._count_step()
                raise
            self._rounds.restart()
            some_rank_steps = notes.any_rank(Flag.IN_STEP)
            self._reset()
            self._count_step()
        if self._layout_is_outdated and self._roster is not None:
            names = self._roster.trainable()
            arrivals = [Slot(p, n) for p, n in names.items() if id(p) not in self._parameter_ids]
            if arrivals:
                late = Layout(arrivals, self._settings.groups)
                self._memory.note_given(late.parameters)
                self._memory.exclude_overlaps()
                Rounds(late, self._settings, self._memory).meet(flag)
            self._lay_out()
        return some_rank_steps

    def _count_step(self) -> None:
        if self._layout.watch:
            self._layout.watch.before_update()

    def _forget_passes(self) -> None:
        for slot in self._layout.slots:
            slot.passes = 0

    def _allow_more_passes(self) -> None:
        """Hooks that run before autograd adds cost time, so only programs that need them pay."""
        self._forget_passes()
        if len(self._before_hooks) < len(self._after_hooks):

            @unserializable_hook
            def before_gradient(_: Tensor) -> None:
                if (self.phase, Event.GRADIENT_COMING) in TRANSITIONS:
                    with self._lock:
                        self.handle(Event.GRADIENT_COMING)

            for slot in self._after_hooks.keys() - self._before_hooks.keys():
                handle = add_hook(slot.parameter, Tensor.register_hook, before_gradient)
                self._before_hooks[slot] = handle

    def _require_own_names(self) -> None:
        """Namesakes in flight together would match in whichever order each rank sent them."""

        def namesake_is_busy() -> bool:
            return any(
                other is not self
                and other.phase in BUSY
                and other.tag == self.tag
                and other._settings.process_set.process_set_id == set_id
                for other in _reducers
            )

        set_id = self._settings.process_set.process_set_id
        if namesake_is_busy():
            gc.collect()  # The program may have dropped the other optimizer.
            if namesake_is_busy():
                raise ValueError(
                    "The gradients of another DistributedOptimizer with the same parameter shapes "
                    f"and names, such as {self._layout.slots[0].name}, are already in flight on "
                    "this rank. Give each its own names, as with "
                    'model.named_parameters(prefix="critic").'
                )

    def _require_unsummed(self) -> None:
        """Another optimizer's hooks may have summed a gradient, which must not happen twice."""
        for rival in self._rivals():
            if rival._settings.op != Sum or rival._first_parameter is None:
                continue
            for slot in self._layout.slots:
                is_shared = id(slot.parameter) in rival._parameter_ids
                if is_shared and raw_grad(slot.parameter) is not None:
                    raise NotImplementedError(
                        f"Another DistributedOptimizer also has {slot.name}, and sums its gradient "
                        "over the ranks. With op=Sum, give each optimizer its own backward pass, "
                        "and call that optimizer's zero_grad() just before it."
                    )

    # Parameters and their hooks.

    def _lay_out(self) -> None:
        """A parameter that leaves the optimizer is reduced until the session ends."""
        names = {} if self._roster is None else self._roster.trainable()
        slots = {slot.parameter: slot for slot in self._layout.slots}
        for slot in slots.values():
            slot.bucket = None
            if slot.parameter not in names and not self._is_first_step_of_session:
                # Another parameter may have taken the place from which this one had its name.
                renamed = slot.name.startswith(_REMOVED)
                names[slot.parameter] = slot.name if renamed else _REMOVED + slot.name + self.tag
        for parameter, name in names.items():
            slots.setdefault(parameter, Slot(parameter, name)).name = name
        self._layout = Layout([slots[parameter] for parameter in names], self._settings.groups)
        self._layout.watch = watch_of(names, self.tag, self._settings.process_set)
        self._rounds = self._make_rounds(self._layout, self._settings, self._memory)
        self._parameter_ids = set(map(id, self._layout.parameters))
        self._classes = set(map(type, self._layout.parameters))
        self._layout_is_outdated = False
        self._attach()
        self._enter(self.phase)

    def _lay_out_for_session(self) -> None:
        """An elastic job may have regrouped or reshaped a newcomer's parameters by now."""
        if self._is_first_step_of_session:
            self._lay_out()
            self._is_first_step_of_session = False

    def _rivals(self) -> list["Reducer"]:
        """The other optimizers whose hooks are on some of these parameters."""
        others = [other for other in _reducers if other is not self and other._after_hooks]
        return [o for o in others if not self._parameter_ids.isdisjoint(o._parameter_ids)]

    def _attach(self) -> None:
        """Takes the parameters over from other optimizers, which would reduce them twice."""
        for rival in sorted(self._rivals(), key=operator.attrgetter("tag")):
            if rival.phase in OPEN:
                rival.handle(Event.SYNCHRONIZE)
            rival.detach()
        self._remove_hooks([slot for slot in self._after_hooks if slot.bucket is None])
        register = Tensor.register_post_accumulate_grad_hook
        for slot in self._layout.slots:
            if slot not in self._after_hooks:
                self._after_hooks[slot] = add_hook(slot.parameter, register, self._make_hook(slot))

    def _remove_hooks(self, slots: list[Slot]) -> None:
        for slot in slots:
            self._after_hooks.pop(slot).remove()
            if slot in self._before_hooks:
                self._before_hooks.pop(slot).remove()


def _all_parameters() -> Iterator[Tensor]:
    for reducer in list(_reducers):
        yield from reducer._layout.parameters


def _forget_session() -> None:
    for reducer in list(_reducers):
        reducer.forget_session()


runtime.after_stop.append(_forget_session)
