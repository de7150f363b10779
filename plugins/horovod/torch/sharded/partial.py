"""Gradients of which only this rank's rows are reduced.

They are kept off `.grad`, where nothing could tell them from finished ones. Python code that reads
`.grad` gets a stand-in, and any other code finds None.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from horovod.common.constants import ALLREDUCE, Max, Min, Sum
from horovod.common.runtime import runtime
from horovod.torch.compiler import never_compiled
from horovod.torch.grad_guard import Reader, hidden, raw_grad, set_raw_grad, show_stand_ins
from horovod.torch.rounds import with_layout
from horovod.torch.sharded.plan import Place, Plan
from horovod.torch.sharded.stand_in import StandIn
from horovod.torch.streams import note_use


@dataclasses.dataclass(slots=True, eq=False)
class Partial:
    owner: "PartialGradients"
    place: Place
    gradient: Tensor  # Dense, with the parameter's shape.
    sparse_dim: int = 0  # What it would have in an unsharded optimizer.
    mark: float = 1  # Follows the writes to it and their operands, for WriteCheck.
    is_whole: bool = False  # It has been gathered or zeroed, and is back on `.grad`.
    norm: tuple[float, Tensor] | None = None  # An order, and the whole gradient's norm.

    @property
    def is_current(self) -> bool:
        return hidden.get(self.place.key) is self

    def own_rows(self) -> Tensor | None:
        return None if self.place.rows is None else self.place.own_rows(self.gradient)

    @never_compiled
    def stand_in(self, reader: Reader) -> Tensor:
        return StandIn(self, reader is not Reader.OTHER)

    def is_shown_by(self, value: object) -> bool:
        return isinstance(value, StandIn) and value.partial is self

    def note_write(self, *operands: float) -> None:
        factor = 3 * math.prod(abs(it) for it in operands if it and math.isfinite(it))
        self.mark, self.norm = min(max(self.mark * factor, 1e-40), 1e40), None

    def reveal(self) -> None:
        """Once all its rows are right."""
        if self.is_current:
            del hidden[self.place.key]
            set_raw_grad(self.place.parameter, with_layout(self.gradient, self.sparse_dim))
        self.is_whole = True


class PartialGradients:
    """Those of one optimizer."""

    def __init__(self) -> None:
        self.plan: Plan | None = None  # By which they were reduced.
        # Waits for the other ranks, and says whether all are about to compute on these gradients.
        # If they are not, it has made the gradients whole, or they can't be used.
        self.meet: Callable[[], bool] = lambda: False

    def hide(self, plan: Plan, places: Sequence[Place], sparse_dims: dict[int, int]) -> None:
        """`sparse_dims` is by the id of the parameter."""
        self.plan = plan
        for place in places:
            if (gradient := raw_grad(place.parameter)) is not None:
                hidden[place.key] = Partial(self, place, gradient)
                set_raw_grad(place.parameter, None)
        for key, sparse_dim in sparse_dims.items():
            if isinstance(partial := hidden.get(key), Partial):
                partial.sparse_dim = sparse_dim
        show_stand_ins(self, plan.classes)

    def find(self, parameter: Tensor) -> Partial | None:
        partial = hidden.get(id(parameter))
        if partial is None or (isinstance(partial, Partial) and partial.owner is self):
            return partial
        raise NotImplementedError(
            "Another sharded optimizer has reduced the gradient of one of this optimizer's "
            "parameters. Give each optimizer its own backward pass, and call that optimizer's "
            "zero_grad() just before it."
        )

    def by_stage(self) -> list[list[Partial]]:
        stages = self.plan.stages if self.plan and hidden else []
        found = [[hidden.get(place.key) for place in stage] for stage in stages]
        own = [
            [it for it in each if isinstance(it, Partial) and it.owner is self] for each in found
        ]
        return list(filter(None, own))

    def forget(self) -> None:
        for key, partial in list(hidden.items()):
            if isinstance(partial, Partial) and partial.owner is self:
                del hidden[key]
        show_stand_ins(self, ())

    def before_zeroing(self, parameters: Sequence[Tensor], set_to_none: bool) -> None:
        """Spares zero_grad() a stand-in for each parameter."""
        partials = list(map(hidden.pop, map(id, parameters), itertools.repeat(None)))
        for parameter, partial in () if set_to_none else zip(parameters, partials, strict=True):
            if partial:
                set_raw_grad(parameter, partial.gradient)
        if not hidden:
            show_stand_ins(self, ())

    def carry_over(self, parameters: Iterable[Tensor]) -> None:
        """For gradients that the program has not zeroed, before they are reduced again.

        Unsharded, each rank would add the old gradient. Here its owner adds it for all of them.
        """
        for parameter in parameters:
            if partial := self.find(parameter):
                assert self.plan
                total, own = partial.gradient.detach(), partial.own_rows()
                own = None if own is None else own.detach() * self.plan.members
                total.zero_()
                if own is not None:
                    partial.place.own_rows(total).copy_(own)
                if (added := raw_grad(parameter)) is not None:
                    note_use(added)
                    total += added.detach()
                del hidden[id(parameter)]
                set_raw_grad(parameter, with_layout(partial.gradient, partial.sparse_dim))

    def make_whole(self) -> None:
        """A collective."""
        if not (stages := self.by_stage()):
            return
        assert self.plan
        gather, ops = self.plan.gather, []
        for stage in stages:
            ops.append(
                gather("gradients", [it.place for it in stage], [it.gradient for it in stage])
            )
        runtime.session.wait_all(ops)
        for stage in stages:
            for partial in stage:
                partial.reveal()
        show_stand_ins(self, ())

    def measure(self, order: float) -> None:
        """A collective, which gives each gradient its `norm`. One call serves a loop over all."""
        partials = [it for stage in self.by_stage() for it in stage]
        device = partials[0].gradient.device
        # The largest or smallest norm is the whole's. Other norms are added up as powers.
        op, power = {math.inf: (Max, 1.0), -math.inf: (Min, 1.0), 0: (Sum, 1.0)}.get(
            order, (Sum, order)
        )
        owned = {n: rows for n, it in enumerate(partials) if (rows := it.own_rows()) is not None}
        owned = {number: rows for number, rows in owned.items() if rows.numel()}
        norms = dict(zip(owned, _norms([*owned.values()], order), strict=True))
        none = torch.full([], math.inf if order < 0 else 0.0, device=device)
        totals = torch.stack([norms.get(n, none).to(device) for n in range(len(partials))])
        totals = totals.double() ** power
        self.reduce("gradient_norms", totals, op)
        for partial, norm in zip(partials, (totals ** (1 / power)).unbind(), strict=True):
            partial.norm = order, norm

    def reduce(self, name: str, values: Tensor, op: int) -> None:
        assert self.plan and self.plan.process_set
        set_id = self.plan.process_set.process_set_id
        runtime.session.run(ALLREDUCE, values, values, name + self.plan.tag, set_id, op)


def _norms(tensors: Sequence[Tensor], order: float) -> list[Tensor]:
    if not tensors or any(tensor.element_size() < 4 for tensor in tensors):
        wide = [torch.promote_types(tensor.dtype, torch.float32) for tensor in tensors]
        pairs = zip(tensors, wide, strict=True)
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor, dtype in pairs]
    return list(torch._foreach_norm(tensors, order))


def _forget_session() -> None:
    """The owners of the other rows may be gone."""
    for owner in {it.owner for it in hidden.values() if isinstance(it, Partial)}:
        owner.forget()


runtime.after_stop.append(_forget_session)
