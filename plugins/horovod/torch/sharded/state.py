"""This rank's share of an optimizer's state.

The state is either whole, in `optimizer.state` as PyTorch has it, or in shares. It is whole at the
start and after load_state_dict(), and the next step takes this rank's rows and frees the rest.
"""

import collections
import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.process_sets import global_process_set
from horovod.common.shares import trading
from horovod.common.shares.dealing import all_rows, cut_axis, shape_of_rows
from horovod.common.shares.parts import Holding, Part
from horovod.torch import array_kind  # noqa: F401 (It makes tensors known to parts and bundles.)
from horovod.torch.pickling import dense_strides
from horovod.torch.roster import Roster
from horovod.torch.sharded.plan import Plan

MASTER = "master_weight"


class Locked(MutableMapping[Any, Any]):
    """Is `optimizer.state` while that is in shares, so that nothing takes a share for the whole."""

    def __init__(self, forget: Callable[[], None]) -> None:
        self._forget = forget

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "The optimizer is sharded, so this rank has only its share of the state. Call "
            "optimizer.full_state_dict() on every rank, and save the result on one."
        )

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = __reduce_ex__ = _refuse

    def clear(self) -> None:
        self._forget()

    def __repr__(self) -> str:
        return "<an optimizer's state, in shares on the ranks>"


@dataclasses.dataclass(slots=True, eq=False)
class Piece:
    """This rank's rows of one parameter."""

    parameter: Tensor
    rows: range
    values: dict[Any, Any]  # The optimizer's state for them.
    master: Tensor | None = None
    # A view of the rows, which is made again if the parameter gets other memory.
    weights: Tensor = dataclasses.field(init=False)
    is_dense: bool = dataclasses.field(init=False)
    address: int | None = None

    def follow_parameter(self) -> None:
        self.weights, shape = self.parameter.detach(), tuple(self.parameter.size())
        if self.rows != all_rows(shape):
            self.weights = self.weights.narrow(cut_axis(shape), self.rows.start, len(self.rows))
        self.is_dense = dense_strides(self.weights) == self.weights.stride()
        self.address = self.parameter.data_ptr() or None


class Shares:
    def __init__(
        self, optimizer: torch.optim.Optimizer, roster: Roster, master_weights: bool
    ) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)  # Its `state` holds this object.
        self._roster = roster
        self._mastered = (torch.float16, torch.bfloat16) if master_weights else ()
        self._locked = Locked(self.forget)
        self.pieces: dict[int, Piece] = {}  # By the id of the parameter.
        self.common: dict[Any, Any] = {}  # Entries of the state that belong to no parameter.
        self._plan: Plan | None = None  # The latest that all ranks have followed.
        self._is_settled = False  # The pieces are that plan's.
        self._era, self._updates = "", 0
        self._holding = Holding(None, 0, 1, [])  # All but its parts.

    @property
    def is_whole(self) -> bool:
        return self._optimizer.state is not self._locked

    @property
    def members(self) -> int:
        """Among how many the state is dealt, unless it is whole."""
        return self._holding.members

    def has_master(self, parameter: Tensor) -> bool:
        return parameter.dtype in self._mastered

    def forget(self) -> None:
        self._optimizer.state = collections.defaultdict(dict)
        self.pieces, self.common = {}, {}

    def holding(self, names: dict[Tensor, str] | None = None) -> Holding:
        """It shares the state's memory."""
        if self.is_whole:
            self._take_whole()
        names, parts = self._roster.members() if names is None else names, []
        for piece in self.pieces.values():
            values = piece.values | ({} if piece.master is None else {MASTER: piece.master})
            if values and (name := names.get(piece.parameter)):
                parts.append(Part(name, tuple(piece.parameter.size()), piece.rows, values))
        return self._holding._replace(parts=parts)

    def follow(self, plan: Plan) -> None:
        """A collective if the plan is new. Afterwards there is a piece for each of its own rows."""
        if plan is self._plan and self._is_settled and not self.is_whole:
            return
        holding = self.holding({it.parameter: it.name for it in plan.places.values()})
        team = plan.process_set if plan is not self._plan else None
        own = holding.stamp if holding.members > 1 else None
        stamps = allgather_object(own, "shares.stamps", team) if team else [own]
        stamp = next(filter(None, stamps), None)
        if team and stamp:
            parts = trading.redeal([holding] if own == stamp else [], plan.own_rows(), team)
        else:
            trading.require_all(holding.members, [holding.member])
            rows = plan.own_rows()
            parts = [part.take(rows[part.key]) for part in holding.parts if part.key in rows]
        if plan is not self._plan:
            self._era, self._updates = trading.new_era(team) if team else os.urandom(8).hex(), 0
        self._settle(plan, parts)

    def take_from(
        self, root_rank: int, plan: Plan, holdings: Callable[[Hashable], Sequence[Holding]]
    ) -> None:
        """A collective of the whole job: deals out the state of which the root has a share."""
        stamp = broadcast_object(self.holding().stamp, root_rank, "shares.stamp")
        parts = trading.redeal(holdings(stamp), plan.own_rows(), global_process_set)
        era = trading.new_era(global_process_set)
        self._era = era if plan.process_set else os.urandom(8).hex()
        self._updates = 0
        self._settle(plan, parts)

    def restore(self, holding: Holding) -> None:
        """Goes back to what holding() once gave, on all ranks, once the rest has been loaded."""
        self._take_whole()
        parameters = {name: parameter for parameter, name in self._roster.members().items()}
        parts = {part.key: part for part in holding.parts}
        pieces = [self._piece(parameters[it], parts[it]) for it in parts if it in parameters]
        self.pieces, self._plan = {id(it.parameter): it for it in pieces}, None
        self._holding = holding._replace(parts=[])

    def count_update(self) -> None:
        """The count never goes back, so that a stamp from before a restore() is not used again."""
        self._updates += 1
        self._holding = self._holding._replace(stamp=(self._era, self._updates))

    @contextlib.contextmanager
    def showing(self, parts: Sequence[Part] = ()) -> Iterator[None]:
        """Meanwhile `optimizer.state` is a plain dict of the common entries and whole `parts`."""
        if self.is_whole:
            self._take_whole()
        parameters = {name: parameter for parameter, name in self._roster.members().items()}
        by_key = {part.key: part.values for part in parts}
        entries = {parameters[key]: by_key[key] for key in parameters if key in by_key}
        self._optimizer.state = collections.defaultdict(dict, entries | self.common)
        try:
            yield
        finally:
            state = self._optimizer.state
            self.common = {key: it for key, it in state.items() if not isinstance(key, Tensor)}
            self.lock()

    def lock(self) -> None:
        self._optimizer.state = self._locked

    def _take_whole(self) -> None:
        """Makes this rank the only member of a dealing of its own. Nothing is copied."""
        self.pieces, self.common = {}, {}
        for key, entry in self._optimizer.state.items():
            if isinstance(key, Tensor):
                self.pieces[id(key)] = Piece(key, all_rows(tuple(key.size())), entry)
            else:
                self.common[key] = entry
        self._holding = Holding(os.urandom(8).hex(), 0, 1, [])
        self._is_settled = False
        self.lock()

    def _settle(self, plan: Plan, parts: Sequence[Part]) -> None:
        by_key, pieces = {part.key: part for part in parts}, {}
        for key, place in plan.places.items():
            if place.rows is not None:
                empty = Part(place.name, place.deal.shape, place.rows, {})
                pieces[key] = self._piece(place.parameter, by_key.get(place.name, empty))
        self.pieces, self._plan, self._is_settled = pieces, plan, True
        self._holding = Holding(None, plan.member, plan.members, [])
        self.count_update()

    def _piece(self, parameter: Tensor, part: Part) -> Piece:
        piece = Piece(parameter, part.rows, {})
        if not part.values:
            return piece
        if part.shape != tuple(parameter.size()):
            raise ValueError(
                f"the optimizer's state for {part.key} is for the shape {list(part.shape)}, and "
                f"the parameter has {list(parameter.size())}"
            )
        piece.follow_parameter()
        weights, shape = piece.weights, shape_of_rows(part.shape, part.rows)

        def fitted(value: Tensor) -> Tensor:
            is_narrow = value.is_floating_point() and value.element_size() < 4
            dtype = torch.float32 if is_narrow and self.has_master(parameter) else value.dtype
            if value.ndim and value.shape == shape and value.layout is torch.strided:
                # Fused optimizers rely on state that is laid out like its parameter.
                return torch.empty_like(weights, dtype=dtype).copy_(value)
            device = value.device if value.is_cpu and not value.ndim else parameter.device
            return value.to(device, dtype, copy=True)

        piece.values = tree_map_only(Tensor, fitted, dict(part.values))
        master = piece.values.pop(MASTER, None)
        if master is not None and self.has_master(parameter):
            piece.master = master.to(parameter.device)
        return piece
