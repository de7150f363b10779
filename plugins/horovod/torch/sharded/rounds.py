"""A sharded optimizer's rounds. Round 0 leaves each row of a gradient reduced only on its owner.

Later rounds are rare, and reduce their increments on all ranks.
"""

from torch import Tensor

from horovod.common.constants import Average, Sum
from horovod.torch.buckets import Bucket, Layout, Settings, Slot
from horovod.torch.compression import Compression
from horovod.torch.grad_guard import hidden
from horovod.torch.grad_memory import GradientMemory
from horovod.torch.notes import Flag, Notes
from horovod.torch.rounds import Round, Rounds, outside_autograd
from horovod.torch.sharded.partial import PartialGradients
from horovod.torch.sharded.plan import Place, Planner
from horovod.torch.streams import note_use


def reduces_by_rows(settings: Settings) -> bool:
    """A program's own compressor may send anything, and need all of it back."""
    is_cast = settings.compression in (Compression.none, Compression.fp16, Compression.bf16)
    return is_cast and settings.op in (Average, Sum)


class ShardRounds(Rounds):
    def __init__(
        self,
        planner: Planner,
        partials: PartialGradients,
        layout: Layout,
        settings: Settings,
        memory: GradientMemory,
    ) -> None:
        super().__init__(layout, settings, memory)
        self._planner, self._partials = planner, partials
        self._shared: list[Place] = []  # What round 0 has sent as shares.
        # A program has the gradients' memory, and will read it without asking for `.grad`.
        self._wants_whole = False

    def _flags(self) -> list[Flag]:
        return super()._flags() + [Flag.WANTS_WHOLE] * self._wants_whole

    def _send_gradients(self, round_: Round, bucket: Bucket) -> None:
        self._wants_whole |= self._memory.is_any_held(bucket.parameters)
        if hidden:
            with outside_autograd():
                self._partials.carry_over(bucket.parameters)
        super()._send_gradients(round_, bucket)

    def _submit_gradients(self, round_: Round, bucket: Bucket, tensors: list[Tensor]) -> None:
        plan = self._planner.plan_for(self._layout)
        if plan.members == 1:
            round_.submit(bucket, tensors)
            return
        parameters = bucket.parameters
        if len(tensors) < len(parameters):  # Some are frozen, or travel as sparse tensors.
            parameters = [slot.parameter for slot in bucket.slots if slot in round_.dense]
        places = list(map(plan.places.__getitem__, map(id, parameters)))
        self._shared += places
        round_.submit(bucket, tensors, plan.shares(places))

    def _store_gradients(self, round_: Round, sparse_dims: dict[Slot, int]) -> None:
        places, self._shared = self._shared, []
        keys = {place.key for place in places} if sparse_dims else set()
        whole = {slot: dim for slot, dim in sparse_dims.items() if id(slot.parameter) not in keys}
        super()._store_gradients(round_, whole)
        by_id = {id(slot.parameter): dim for slot, dim in sparse_dims.items()}
        if places:
            self._partials.hide(self._planner.plan_for(self._layout), places, by_id)

    def _add_increment(self, slot: Slot, increment: Tensor) -> None:
        if partial := self._partials.find(slot.parameter):
            note_use(increment)
            partial.gradient.detach().add_(increment.detach())
            partial.note_write()
        else:
            super()._add_increment(slot, increment)

    def _finish(self, round_: Round) -> None:
        super()._finish(round_)
        if _needs_whole_gradients(round_.notes):
            self.writes.require_agreement(round_.notes)  # Or the ranks might gather different ones.
            self.writes.note_changes()
            self._partials.make_whole()


def _needs_whole_gradients(notes: Notes) -> bool:
    """Only when no rank is in a pass are all of them waiting for the round, and free to gather."""
    clips_alone = notes.any_rank(Flag.AT_FENCE, Flag.ON_SHARES) and notes.any_rank(Flag.IN_STEP)
    is_asked_for = notes.any_rank(Flag.IN_SYNCHRONIZE, Flag.WANTS_WHOLE)
    return (clips_alone or is_asked_for) and not notes.any_rank(Flag.AFTER_PASS)
