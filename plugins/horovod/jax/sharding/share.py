"""What stands in a sharded optimizer's state in the place of an array that is dealt out."""

from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from horovod.common.objects import allgather_object
from horovod.common.process_sets import ProcessSet
from horovod.common.shares.dealing import Deal, Shape, shape_of_rows
from horovod.jax.sharding.plan import Plan

_FIELDS = [jax.tree_util.GetAttrKey(it) for it in ("part", "stamp", "seat")]
IS_A_PART = (
    "this is one rank's share of a sharded optimizer's state. Have all ranks call the optimizer's "
    "full_state(), and use its result"
)


@jax.tree_util.register_pytree_with_keys_class
class Share:
    """A pytree node. `part` has this member's rows of the `deal`, or the shape (0,) if it has none.

    The first share of a state has two more arrays. The `stamp` holds a checksum of what the state
    was cut from, and the number of updates since. It is equal where the ranks' shares belong
    together. The `seat` is empty. Its shape gives away leaves that were saved by another member.
    """

    __slots__ = ("leaf", "part", "plan", "seat", "stamp")

    def __init__(self, plan: Plan, leaf: int, part: Any, stamp: Any, seat: Any) -> None:
        self.plan, self.leaf, self.part, self.stamp, self.seat = plan, leaf, part, stamp, seat

    @staticmethod
    def of(plan: Plan, leaf: int, part: Any, dtype: Any, stamp: Any) -> "Share":
        """`part` is None on a member that owns no rows."""
        seat = None if stamp is None else jnp.zeros((0, plan.member, plan.members))
        return Share(plan, leaf, jnp.zeros(0, dtype) if part is None else part, stamp, seat)

    def tree_flatten(self) -> Any:
        return (self.part, self.stamp, self.seat), (self.plan, self.leaf)

    def tree_flatten_with_keys(self) -> Any:
        children, static = self.tree_flatten()
        return [*zip(_FIELDS, children, strict=True)], static

    @classmethod
    def tree_unflatten(cls, static: tuple[Plan, int], children: Any) -> "Share":
        return cls(*static, *children)

    @property
    def whole_shape(self) -> Shape:
        return self.plan.layout.leaf_shapes[self.leaf]

    @property
    def deal(self) -> Deal:
        return deal_of_leaf(self.plan, self.leaf)

    @property
    def rows(self) -> range | None:
        return self.deal.rows_of(self.plan.member)

    def check(self, plan: Plan) -> None:
        """Raises unless this is the share that `plan` gives to this member."""
        if self.plan.layout != plan.layout:
            raise ValueError(
                "this state was sharded for other parameters, for another optimizer or process "
                "set, or for other keyword arguments of update(), which init() takes too"
            )
        shape = (0,) if self.rows is None else shape_of_rows(self.deal.shape, self.rows)
        has_seat = self.seat is None or self.seat.shape == (0, plan.member, plan.members)
        if self.plan is not plan or self.part.shape != shape or not has_seat:
            raise ValueError(
                f"this is not the share of {plan} in a sharded optimizer's state. To move a state "
                "to other ranks, use full_state() and shard_state(), or an elastic JaxState"
            )

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(IS_A_PART)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"can't pickle or copy it: {IS_A_PART}")

    def __repr__(self) -> str:
        return f"Share({self.plan}, of {self.whole_shape}: {self.part!r})"


def deal_of_leaf(plan: Plan, leaf: int) -> Deal:
    home = plan.layout.homes[leaf]
    assert home is not None
    return plan.deal_of(home, plan.layout.leaf_shapes[leaf])


def is_share(value: Any) -> bool:
    return type(value) is Share


def shares_in(tree: Any) -> list[Share]:
    return [*filter(is_share, jax.tree.leaves(tree, is_share))]


def stamps_of(shares: Iterable[Share]) -> tuple[tuple[int, ...], ...]:
    """Outside jit."""
    return tuple(tuple(it.stamp.tolist()) for it in shares if it.stamp is not None)


DO_NOT_BELONG_TOGETHER = (
    "the ranks' shares of a sharded optimizer's state are not parts of one state. Give init() the "
    "same parameters on all ranks, or shard_state() the same state: broadcast them beforehand"
)


def require_one_state(shares: list[Share], process_set: ProcessSet) -> None:
    """A collective, outside jit. Raises on all ranks or on none."""
    ranks, member = tuple(process_set.ranks), process_set.rank()
    are_own = all(
        (it.plan.layout.ranks or ranks, it.plan.member, it.plan.members)
        == (ranks, member, len(ranks))
        for it in shares
    )
    seen = allgather_object((are_own, stamps_of(shares)), "shares.stamps", process_set)
    if not all(are_own for are_own, _ in seen):
        raise ValueError(f"this optimizer's state is not sharded over the ranks {list(ranks)}")
    if len(set(seen)) > 1:
        raise ValueError(DO_NOT_BELONG_TOGETHER)
