"""The shares in an elastic state's trees: how they are committed, and dealt again."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from horovod.common.exceptions import StateLostError
from horovod.common.objects import allgather_object
from horovod.common.process_sets import global_process_set
from horovod.common.shares import trading
from horovod.common.shares.dealing import Deal
from horovod.common.shares.parts import Holding, Part
from horovod.common.shares.vault import Vault
from horovod.jax.sharding.plan import Layout, Plan, plan_for, present_plan
from horovod.jax.sharding.share import (
    DO_NOT_BELONG_TOGETHER,
    Share,
    deal_of_leaf,
    stamps_of,
)

_ARRAY = "array"


class Slot(NamedTuple):
    """A share without its rows."""

    plan: Plan
    leaf: int
    dtype: Any
    stamp: tuple[int, ...] | None

    @staticmethod
    def of(share: Share) -> "Slot":
        if share.plan.layout.ranks is not None:
            raise NotImplementedError(
                "a JaxState can't hold the state of an optimizer that is sharded over a process "
                "set: it gives all ranks the state of rank 0"
            )
        share.check(share.plan)
        return Slot(share.plan, share.leaf, share.part.dtype, next(iter(stamps_of([share])), None))

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    @property
    def deal(self) -> Deal:
        return deal_of_leaf(self.plan, self.leaf)

    @property
    def rows(self) -> range | None:
        return self.deal.rows_of(self.plan.member)

    def outline(self) -> Any:
        """An array of the whole shape that takes no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.layout.leaf_shapes[self.leaf])

    def dealt_now(self) -> "Slot":
        return self._replace(plan=present_plan(self.layout, global_process_set))

    def filled(self, array: Any) -> Share:
        # A copy, since JAX may take over an array's memory, and a donation then changes it.
        part = None if array is None else jnp.asarray(np.array(array, order="C"))
        stamp = None if self.stamp is None else jnp.array(np.array(self.stamp, np.uint32))
        return Share.of(self.plan, self.leaf, part, self.dtype, stamp)

    def for_one_member(self, dtype: Any) -> "Slot":
        return self._replace(plan=plan_for(self.layout, 0, 1), dtype=dtype)


def arrays_of(parts: Iterable[Part]) -> dict[str, Any]:
    return {part.key: part.values[_ARRAY] for part in parts}


class _Stamp(NamedTuple):
    era: str  # Empty until the first sync().
    stage: int  # A program can change its state without an update, as by jax.tree.map().
    members: int
    of_states: Hashable


class Shares:
    """Those of one JaxState, by keys that all ranks have in common."""

    def __init__(self, find: Callable[[], dict[str, Share]]) -> None:
        self._find = find
        self.vault = Vault(self._holding)
        self._mark = self._saved_mark = "", 0
        self._stages = 0

    def begin_stage(self) -> None:
        self._stages += 1
        self._mark = self._mark[0], self._stages

    def save(self) -> None:
        if self._mark == self._saved_mark and self._has_changed_under_its_stamp():
            self.vault.clear()
        self.vault.save()
        self._saved_mark = self._mark

    def restore(self) -> dict[str, Any]:
        """Returns this rank's rows in the last commit."""
        self._mark, saved = self._saved_mark, self.vault.saved()
        return arrays_of(saved.parts if saved else ())

    def redeal(self, slots: Mapping[str, Slot]) -> dict[str, Any]:
        """A collective: returns this rank's rows for `slots`, of the state that rank 0 has."""
        parts = self._trade(slots) if slots else []
        # Also without shares, since an update may yet make some.
        self._mark, self._stages = (trading.new_era(global_process_set), 0), 0
        return arrays_of(parts)

    def _trade(self, slots: Mapping[str, Slot]) -> list[Part]:
        stamps = allgather_object(self._stamp(self._find()), "shares.stamp")
        stamp = stamps[0]
        wanted = {key: rows for key, slot in slots.items() if (rows := slot.rows) is not None}
        try:
            return trading.redeal(self.vault.holdings(stamp), wanted, global_process_set)
        except StateLostError:
            if not stamp.era and len(set(stamps)) > 1 and stamp.members == len(stamps):
                raise ValueError(DO_NOT_BELONG_TOGETHER) from None
            raise

    def _stamp(self, shares: Mapping[str, Share]) -> _Stamp | None:
        if not shares:
            return None
        return _Stamp(*self._mark, _plan_of(shares).members, stamps_of(shares.values()))

    def _holding(self) -> Holding | None:
        if not (shares := self._find()):
            return None
        parts = [
            Part(key, share.deal.shape, rows, {_ARRAY: np.asarray(share.part)})
            for key, share in shares.items()
            if (rows := share.rows) is not None
        ]
        plan = _plan_of(shares)
        return Holding(self._stamp(shares), plan.member, plan.members, parts)

    def _has_changed_under_its_stamp(self) -> bool:
        """Then the vault would keep the older rows, and the copies of other ranks' are stale."""
        present = self._holding()
        if not present or not (saved := self.vault.saved()) or saved.stamp != present.stamp:
            return False
        old, new = arrays_of(saved.parts), arrays_of(present.parts)
        return old.keys() != new.keys() or any(old[it].tobytes() != new[it].tobytes() for it in new)


def _plan_of(shares: Mapping[str, Share]) -> Plan:
    plans = {(it.plan.member, it.plan.members): it.plan for it in shares.values()}
    if len(plans) > 1:
        raise ValueError(f"this state has shares from different dealings: {[*plans.values()]}")
    return plans.popitem()[1]
