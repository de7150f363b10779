"""The collectives of one step.

A rank can't know whether a backward pass is its last, and ranks may make different numbers of
passes. So a step is a series of rounds, which every rank takes part in, in the same order:

  - A rank sends a round at the end of a pass, without waiting for it.
  - Round 0 reduces every `.grad`. A later round reduces only what passes have added since, for the
    buckets in which any rank has such an increment, and the result is added to the gradient. The
    other ranks send zeros for those, whatever their programs are doing by then.
  - A rank that has come to a fence, synchronize() or step() sends rounds with nothing new in them
    until the notes show that all ranks have come that far.

The usual step has two: round 0 with the gradients, and round 1 with notes alone.
"""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from horovod.common._native import Op
from horovod.common.constants import ALLREDUCE, REDUCE_SHARES, Average, Max, Sum
from horovod.common.runtime import runtime
from horovod.torch import channels_last, shape_check
from horovod.torch.buckets import Bucket, Layout, Settings, Slot
from horovod.torch.compression import Compression
from horovod.torch.follow_up import FollowUp
from horovod.torch.grad_guard import any_grad, raw_grad, set_raw_grad
from horovod.torch.grad_memory import (
    GradientMemory,
    are_private,
    have_no_other_users,
    is_dense,
    private_copy,
)
from horovod.torch.notes import Flag, Notes
from horovod.torch.streams import note_use
from horovod.torch.tensors import start_sparse_allreduce
from horovod.torch.write_check import WriteCheck

# A rank waits rather than have more rounds in flight. Their names then repeat with this period.
_MOST_ROUNDS_IN_FLIGHT = 32
# The places from which a rank may send notes before it comes to the step's end, in their order.
_BEFORE_THE_END = (Flag.AFTER_PASS, Flag.AT_FENCE, Flag.ON_SHARES)
_sparse_dim_of = operator.attrgetter("sparse_dim")


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    """The result must not depend on the mode of the code that happened to wait for it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Round:
    """One round's collectives on this rank."""

    def __init__(self, index: int, layout: Layout, settings: Settings) -> None:
        self.is_first = index == 0
        self.notes = Notes(layout)
        self.sent: set[Bucket] = set()
        # The gradients that the notes mention: increments, and sparse gradients sent as dense ones.
        self.sparse_dims: dict[Slot, int] = {}
        self.ops: list[Op] = []
        self.dense: set[Slot] = set()  # Those for which prepare() has returned a tensor.
        # Gives the reduced gradient, for each that is not simply reduced in its `.grad`.
        self.results: dict[Slot, Callable[[], Tensor]] = {}
        # The parameters that the round leaves with a gradient, even if the program has dropped it.
        self.trained: list[Slot] = []
        self.shape_check = shape_check.start_if_new(layout, settings.process_set)
        self.follow_up: FollowUp | None = None
        self._layout = layout
        self._settings = settings
        self._sends_views = channels_last.is_agreed(settings.process_set, layout.tag)
        position = index % _MOST_ROUNDS_IN_FLIGHT
        self._suffix = layout.tag if position == 0 else f"{layout.tag}.{position}"

    def submit_notes(self) -> None:
        values, set_id = self.notes.values, self._settings.process_set.process_set_id
        name = "optimizer_notes" + self._suffix
        self.notes_op = runtime.session.submit(ALLREDUCE, values, values, name, set_id, Max)
        self.ops.append(self.notes_op)

    def submit(
        self, bucket: Bucket, tensors: list[Tensor], shares: list[int] | None = None
    ) -> None:
        """With `shares`, each element is reduced only on its owner."""
        settings = self._settings
        if not self.is_first and not self.sent:
            self.trained = [slot for slot in self._layout.slots if slot.parameter.requires_grad]
        self.sent.add(bucket)
        if tensors:
            name, set_id = bucket.name + self._suffix, settings.process_set.process_set_id
            if self._sends_views and bucket.on_gpu:
                # A view may have its tensor's shape, so only the name keeps the two from matching.
                name, tensors = name + ".channels_last", channels_last.views_of(tensors)
            how = name, set_id, settings.op, settings.prescale, settings.postscale, 0, shares
            kind = ALLREDUCE if shares is None else REDUCE_SHARES
            self.ops.append(runtime.session.submit(kind, tensors, tensors, *how))

    def prepare(self, slot: Slot, gradient: Tensor | None) -> list[Tensor]:
        """Returns the gradient's part of its bucket. A dense `gradient` will be overwritten."""
        parameter, settings = slot.parameter, self._settings
        if gradient is not None and (gradient.is_sparse or slot.sparse_dim):
            note_use(gradient)  # A converted copy is sent, and the original may be freed.
        if slot.sparse_dim and not settings.sparse_as_dense:
            sparse = _as_sparse(gradient, parameter, slot.sparse_dim)
            name = slot.name + self._suffix
            self.results[slot] = start_sparse_allreduce(
                sparse, name, settings.op, settings.process_set
            )
            return []
        if gradient is None:
            dense = _zeros_for(parameter)
        elif gradient.is_sparse:
            self.sparse_dims[slot] = gradient.sparse_dim()
            dense = gradient.to_dense()
        else:
            dense = gradient
        sent, context = settings.compression.compress(dense)

        def result() -> Tensor:
            if settings.compression is not Compression.none:
                note_use(sent)  # It belongs to the stream of a hook.
                # A copy keeps the gradient's strides, on which fused optimizers rely.
                dense.copy_(settings.compression.decompress(sent, context))
            return dense

        self.results[slot] = result
        self.dense.add(slot)
        return [sent]


class Rounds:
    """Starts the rounds of a step, and puts their results into `.grad`."""

    def __init__(self, layout: Layout, settings: Settings, memory: GradientMemory) -> None:
        self._layout = layout
        self._settings = settings
        self._memory = memory
        self.writes = WriteCheck(layout)
        # The gradients that passes have added to since the last round was sent.
        self.arrived: set[Slot] = set()
        self._count = 0
        self._open: Round | None = None
        self._in_flight: collections.deque[Round] = collections.deque()
        # Reduced gradients, finished or not, that are off `.grad` so that no pass adds to them.
        self._aside: dict[Slot, Tensor] = {}
        self._found_sparse: dict[Slot, int] = {}
        self._found_channels_last = False
        self._in_earlier_rounds: set[Slot] = set()

    @property
    def needs_arrivals(self) -> bool:
        """Whether the next round depends on `arrived`."""
        return self._count > 0 or self._settings.op not in (Average, Sum)

    def open(self) -> None:
        """Lets send_bucket() begin the next round."""
        self._open = Round(self._count, self._layout, self._settings)

    def send_bucket(self, bucket: Bucket) -> None:
        round_ = self._open
        assert round_ is not None
        bucket.await_streams()
        if bucket.on_gpu and self._layout.watch:
            self._layout.watch.parameters.sample(bucket.parameters)
        if round_.is_first:
            self._send_gradients(round_, bucket)
        else:
            self._send_increments(round_, bucket, self.arrived)

    def send(self, flag: Flag, fingerprint: list[float] | None = None, idle: bool = False) -> None:
        """Sends the rest of the round. An `idle` rank sends only the buckets that others send."""
        if self._open is None:
            self.open()
        round_ = self._open
        assert round_ is not None
        if round_.is_first and self.needs_arrivals:
            round_.sparse_dims = dict.fromkeys(self.arrived, 0) | round_.sparse_dims
        for bucket in () if idle else reversed(self._layout.buckets):
            is_due = round_.is_first or not self.arrived.isdisjoint(bucket.slots)
            if is_due and bucket not in round_.sent:
                self.send_bucket(bucket)
        round_.notes.write([flag, *self._flags()], round_.sent, round_.sparse_dims, fingerprint)
        round_.submit_notes()
        if flag is Flag.AFTER_PASS and len(round_.sent) < len(self._layout.buckets):
            # A rank that reads a gradient needs these, and this one may be waiting for that rank.
            gpus = {bucket.parameters[0].device for bucket in self._layout.buckets if bucket.on_gpu}
            send_rest = functools.partial(self._send_others_buckets, round_)
            round_.follow_up = FollowUp(round_.notes_op, send_rest, gpus)
        self._in_flight.append(round_)
        self._open = None
        self._count += 1
        self.arrived.clear()
        if len(self._in_flight) == _MOST_ROUNDS_IN_FLIGHT and flag is Flag.AFTER_PASS:
            self.settle()

    def set_aside(self, slots: Sequence[Slot]) -> None:
        """A pass then leaves in `.grad` only its own increment."""
        for slot in slots:
            if (gradient := raw_grad(slot.parameter)) is not None:
                self._aside[slot] = gradient
                set_raw_grad(slot.parameter, None)

    def settle(self) -> None:
        """Waits for the rounds that this rank has sent, and leaves their result in `.grad`."""
        self._put_back()
        if self._in_flight:
            with outside_autograd():
                while self._in_flight:
                    self._finish(self._in_flight.popleft())

    def meet(self, flag: Flag, idle: bool = False) -> Notes:
        """Takes part in rounds until no rank is behind this one. Returns the last round's notes."""
        behind = list(itertools.takewhile(lambda each: each is not flag, _BEFORE_THE_END))
        if self._open is not None:
            self.send(Flag.AFTER_PASS)
        while True:
            fingerprint = None
            if self.writes.touched:
                self.settle()
                fingerprint = self.writes.fingerprint()
            self.send(flag, fingerprint, idle)
            notes = self._in_flight[-1].notes
            self.settle()
            if not notes.any_rank(*behind):
                self.writes.require_agreement(notes)
                return notes

    def restart(self) -> None:
        """Makes the next round a round 0. All ranks must do so after the same round."""
        # Ranks wait for a round at different times, so only here do they all know its notes.
        for slot, sparse_dim in self._found_sparse.items():
            slot.sparse_dim = sparse_dim
        if self._found_channels_last:
            channels_last.agree(self._settings.process_set, self._layout.tag)
        self._count, self._found_sparse, self._in_earlier_rounds = 0, {}, set()

    def drop(self) -> None:
        """Gives up on the rounds in flight, whose gradients are then undefined."""
        self._open = None
        while self._in_flight:
            if follow_up := self._in_flight.pop().follow_up:
                follow_up.stop()
        self.arrived.clear()
        self._put_back()
        self._memory.give_back()

    def _flags(self) -> list[Flag]:
        flags = [Flag.UNCHANGED] if self.writes.is_unchanged else []
        return flags + [Flag.CHANNELS_LAST] * self._layout.has_channels_last

    def _put_back(self) -> None:
        while self._aside:
            slot, gradient = self._aside.popitem()
            set_raw_grad(slot.parameter, gradient)

    def _send_gradients(self, round_: Round, bucket: Bucket) -> None:
        tensors = list(map(raw_grad, bucket.parameters))
        if not (
            self._settings.compression is Compression.none
            and not any(map(_sparse_dim_of, bucket.slots))
            and not (bucket.is_complex or self._memory.found_overlaps)
            and have_no_other_users(tensors)
        ):
            gradients, tensors = tensors, []
            with outside_autograd():
                for slot, gradient in zip(bucket.slots, gradients, strict=True):
                    if is_dense(gradient):
                        tensors += round_.prepare(slot, self._memory.claim(slot.parameter))
                    elif slot.is_trained():
                        tensors += round_.prepare(slot, gradient)
        self._submit_gradients(round_, bucket, tensors)

    def _submit_gradients(self, round_: Round, bucket: Bucket, tensors: list[Tensor]) -> None:
        round_.submit(bucket, tensors)

    def _send_increments(self, round_: Round, bucket: Bucket, arrived: set[Slot]) -> None:
        """Includes frozen parameters, since a rank may send its zeros after they have thawed."""
        tensors = []
        with outside_autograd():
            for slot in bucket.slots:
                parameter, increment = slot.parameter, None
                if slot in arrived:
                    increment = raw_grad(parameter)
                    if is_dense(increment) and not are_private([increment], [parameter]):
                        increment = private_copy(increment, parameter)
                    set_raw_grad(parameter, None)
                    round_.sparse_dims[slot] = 0
                tensors += round_.prepare(slot, increment)
        round_.submit(bucket, tensors)

    def _send_others_buckets(self, round_: Round) -> None:
        round_.notes_op.wait()
        for bucket in round_.notes.buckets():
            if bucket not in round_.sent and round_.is_first:
                self._memory.note_given(bucket.parameters)
                self._memory.exclude_overlaps()
                self._send_gradients(round_, bucket)
            elif bucket not in round_.sent:
                self._send_increments(round_, bucket, set())

    def _finish(self, round_: Round) -> None:
        if round_.follow_up:
            round_.follow_up.stop()
            if round_.follow_up.error:
                raise round_.follow_up.error
        if round_.shape_check:
            round_.shape_check.require_agreement(round_.notes_op)
        if len(round_.sent) < len(self._layout.buckets):
            self._send_others_buckets(round_)
        runtime.session.wait_all(round_.ops)
        self._found_channels_last = round_.notes.any_rank(Flag.CHANNELS_LAST)
        sparse_dims = round_.notes.sparse_dims()
        self._found_sparse |= {slot: dim for slot, dim in sparse_dims.items() if dim}
        if round_.is_first:
            self._store_gradients(round_, sparse_dims)
        elif round_.sent:
            self.writes.note_changes()
            for slot, sparse_dim in sparse_dims.items():
                self._add_increment(slot, with_layout(round_.results[slot](), sparse_dim))
            for slot in round_.trained:
                if any_grad(slot.parameter) is None:
                    set_raw_grad(slot.parameter, _missing_gradient(slot))
        self._in_earlier_rounds.update(sparse_dims)

    def _store_gradients(self, round_: Round, sparse_dims: dict[Slot, int]) -> None:
        for slot, result in round_.results.items():
            set_raw_grad(slot.parameter, result())
        for slot, sparse_dim in sparse_dims.items():
            if sparse_dim and (gradient := raw_grad(slot.parameter)) is not None:
                set_raw_grad(slot.parameter, with_layout(gradient, sparse_dim))
        self._memory.give_back()

    def _add_increment(self, slot: Slot, increment: Tensor) -> None:
        gradient = raw_grad(slot.parameter)
        note_use(increment)
        if gradient is None:
            gradient = increment
        elif self._settings.op not in (Average, Sum) and slot in self._in_earlier_rounds:
            raise NotImplementedError(
                f"The gradient of {slot.name} came in parts, from different backward passes, and "
                "only Average and Sum can be reduced part by part."
            )
        elif increment.requires_grad or (gradient.is_sparse and not increment.is_sparse):
            with torch.enable_grad():  # Keeps the graph of backward(create_graph=True).
                gradient = increment + gradient
        else:
            gradient += increment
        set_raw_grad(slot.parameter, gradient)


def _zeros_for(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))


def _missing_gradient(slot: Slot) -> Tensor:
    if slot.sparse_dim:
        return _as_sparse(None, slot.parameter, slot.sparse_dim)
    return _zeros_for(slot.parameter)


def with_layout(gradient: Tensor, sparse_dim: int) -> Tensor:
    return gradient.to_sparse(sparse_dim) if sparse_dim and not gradient.is_sparse else gradient


def _as_sparse(gradient: Tensor | None, parameter: Tensor, sparse_dim: int) -> Tensor:
    if gradient is not None:
        return with_layout(gradient, sparse_dim)
    indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[sparse_dim:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
