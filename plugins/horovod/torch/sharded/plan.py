"""Which rows of an optimizer's parameters this rank owns."""

import dataclasses
import itertools
from collections.abc import Sequence

from torch import Tensor

from horovod.common._native import Op
from horovod.common.constants import GATHER_SHARES, MAX_GROUP_TENSORS, NO_REDUCTION
from horovod.common.process_sets import ProcessSet
from horovod.common.runtime import runtime
from horovod.common.shares.dealing import Deal, Item, cut_axis, deal, shares_of
from horovod.torch import channels_last
from horovod.torch.buckets import Layout
from horovod.torch.roster import Roster

# A stage's weights travel while the next stage is updated. Each costs a call of step().
_MOST_STAGES = 8
_LEAST_STAGE_BYTES = 4 << 20


@dataclasses.dataclass(slots=True, eq=False)
class Place:
    """One parameter in a plan."""

    parameter: Tensor
    key: int  # The parameter's id, since a tensor's hash is a call of Python code.
    name: str
    deal: Deal
    rows: range | None  # This rank's.
    stage: int

    def own_rows(self, tensor: Tensor) -> Tensor:
        """`tensor` has the parameter's shape, and this rank has some of its rows."""
        assert self.rows is not None
        if len(self.deal.owners) == 1:
            return tensor
        return tensor.narrow(cut_axis(self.deal.shape), self.rows.start, len(self.rows))


class Plan:
    """A dealing of some buckets of named parameters. Without a `process_set`, this rank has all."""

    def __init__(
        self,
        buckets: Sequence[Sequence[tuple[Tensor, str]]],
        tag: str,
        process_set: ProcessSet | None,
        by_rows: bool,
    ) -> None:
        self.tag, self.process_set = tag, process_set
        self.member = (process_set.rank() or 0) if process_set else 0
        self.members = len(process_set.ranks) if process_set else 1
        deals = _deal(buckets, self.members, by_rows)
        self.stages: list[list[Place]] = []
        total = sum(_size(p) for bucket in buckets for p, _ in bucket)
        limit, filled = max(total / _MOST_STAGES, _LEAST_STAGE_BYTES), 0
        # Within a host the processors themselves gather, so nothing would overlap.
        can_overlap = self.members > 1 and runtime.topology.host_count > 1
        for bucket in buckets:
            is_full = filled >= limit and (can_overlap or bucket[0][0].is_cuda)
            if is_full or not self._fits_last_stage(bucket):
                self.stages.append([])
                filled = 0
            for parameter, name in bucket:
                its = deals[id(parameter)]
                rows, stage = its.rows_of(self.member), len(self.stages) - 1
                self.stages[-1].append(Place(parameter, id(parameter), name, its, rows, stage))
                filled += _size(parameter)
        self.places = {it.key: it for stage in self.stages for it in stage}
        self.classes = {type(it.parameter) for it in self.places.values()}
        self._shares: dict[tuple[Place, ...], list[int]] = {}

    def _fits_last_stage(self, bucket: Sequence[tuple[Tensor, str]]) -> bool:
        """A stage is one collective."""
        return (
            bool(self.stages)
            and self.stages[-1][0].parameter.device == bucket[0][0].device
            and len(self.stages[-1]) + len(bucket) <= MAX_GROUP_TENSORS
        )

    def own_rows(self) -> dict[str, range]:
        return {it.name: it.rows for it in self.places.values() if it.rows is not None}

    def shares(self, places: Sequence[Place]) -> list[int]:
        """The `values` of a collective on these parameters."""
        if (found := self._shares.get(key := tuple(places))) is None:
            if len(self._shares) > 4 * len(self.places):  # Other parameters are frozen each step.
                self._shares.clear()
            found = self._shares[key] = shares_of(it.deal for it in places)
        return found

    def gather(self, what: str, places: Sequence[Place], tensors: list[Tensor]) -> Op:
        """Starts to fill in the other ranks' rows, for some `places` of one stage."""
        assert self.process_set
        name = f"{what}:{places[0].name}..{places[-1].name}{self.tag}"
        if tensors[0].is_cuda and channels_last.is_agreed(self.process_set, self.tag):
            views = channels_last.views_of([tensor.detach() for tensor in tensors])
            name, tensors = name + ".channels_last", views
        how = name, self.process_set.process_set_id, *NO_REDUCTION, 0, self.shares(places)
        return runtime.session.submit(GATHER_SHARES, tensors, tensors, *how)


def _deal(
    buckets: Sequence[Sequence[tuple[Tensor, str]]], members: int, by_rows: bool
) -> dict[int, Deal]:
    """Frozen parameters have no state, so they are dealt apart, for the day when they thaw."""
    deals: dict[int, Deal] = {}
    for is_trained in True, False:
        alike = [[p for p, _ in each if p.requires_grad == is_trained] for each in buckets]
        items = [[Item(tuple(p.size()), by_rows) for p in each] for each in alike]
        keys = map(id, itertools.chain(*alike))
        deals.update(zip(keys, itertools.chain(*deal(items, members)), strict=True))
    return deals


def _size(parameter: Tensor) -> int:
    return parameter.numel() * parameter.element_size()


class Planner:
    """Keeps a plan for as long as it fits, since a new one means that the state is dealt again."""

    def __init__(self, roster: Roster, process_set: ProcessSet, by_rows: bool) -> None:
        self._roster, self._process_set, self._by_rows = roster, process_set, by_rows
        self._layout: Layout | None = None
        self._session: object = None
        self._basis: object = None
        self._plan = Plan([], "", None, by_rows)

    def plan_for(self, layout: Layout) -> Plan:
        is_same_session = self._session is runtime.session
        if layout is self._layout and is_same_session and layout.slots:
            return self._plan
        if self._roster.is_member():
            buckets = [[(it.parameter, it.name) for it in each.slots] for each in layout.buckets]
            team = self._process_set
        else:
            buckets, team = [[pair] for pair in self._roster.members().items()], None
        basis = layout.tag, [[(id(p), p.size(), p.device) for p, _ in each] for each in buckets]
        if basis != self._basis or not is_same_session:
            self._plan = Plan(buckets, layout.tag, team, self._by_rows)
        self._layout, self._session, self._basis = layout, runtime.session, basis
        return self._plan
