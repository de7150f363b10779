"""The collectives that move shares of the state from one dealing to another, or to all ranks."""

import collections
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from horovod.common.arrays import Collective
from horovod.common.constants import ALLGATHER
from horovod.common.exceptions import StateLostError
from horovod.common.objects import allgather_object
from horovod.common.process_sets import ProcessSet
from horovod.common.runtime import runtime
from horovod.common.shares import bundles
from horovod.common.shares.parts import Holding, Part, join, overlap
from horovod.common.util import and_more


class _Offer(NamedTuple):
    member: int
    members: int
    rows: dict[str, range]


def require_all(members: int, present: Iterable[int]) -> None:
    if missing := sorted(set(range(members)).difference(present)):
        raise StateLostError(
            f"of the {members} shares of a sharded optimizer's state, no rank has number "
            f"{and_more(missing, 8)}. A share outlives its rank if the optimizer is part of an "
            "elastic state, all ranks have called commit(), and only one host is lost at a time"
        )


def new_era(process_set: ProcessSet) -> str:
    """A collective: a name for a new dealing, for the stamps of its holdings."""
    return str(allgather_object(os.urandom(8).hex(), "shares.era", process_set)[0])


def redeal(
    holdings: Sequence[Holding], wanted: Mapping[str, range], process_set: ProcessSet
) -> list[Part]:
    """A collective: returns the `wanted` rows of those parameters that have state.

    All ranks' `holdings` have one stamp. A rank may have none, or several. The result may share
    their memory.
    """
    offers = [_Offer(it.member, it.members, {p.key: p.rows for p in it.parts}) for it in holdings]
    everyone = allgather_object((offers, dict(wanted)), "shares.wanted", process_set)
    own_rank, ranks = runtime.topology.rank, process_set.ranks
    # A share comes from the rank that lists it earliest, which is its owner if that is still here.
    sources: dict[int, tuple[int, _Offer]] = {}
    for _, rank, offer in sorted(
        (place, rank, offer)
        for rank, (offered, _) in zip(ranks, everyone, strict=True)
        for place, offer in enumerate(offered)
    ):
        sources.setdefault(offer.member, (rank, offer))
    require_all(max((offer.members for _, offer in sources.values()), default=1), sources)

    own = {it.member: it for it in reversed(holdings) if sources[it.member][0] == own_rank}
    outgoing = collections.defaultdict(list)
    for rank, (_, asked) in zip(ranks, everyone, strict=True):
        for part in itertools.chain.from_iterable(it.parts for it in own.values()):
            if rows := overlap(part.rows, asked.get(part.key, range(0))):
                outgoing[rank].append(part.take(rows))
    senders = {
        rank
        for rank, offer in sources.values()
        if any(overlap(rows, wanted.get(key, range(0))) for key, rows in offer.rows.items())
    }
    kept = outgoing.pop(own_rank, [])
    packed = {rank: bundles.pack(parts) for rank, parts in outgoing.items()}
    received = bundles.exchange(packed, senders - {own_rank})
    return join(itertools.chain(kept, *map(bundles.unpack, received.values())))


def gather_all(holding: Holding | None, process_set: ProcessSet | None) -> list[Part]:
    """A collective of the process set, if there is one: returns the whole state, on the CPU."""
    if process_set is None:
        return assemble([bundles.pack(holding)])
    is_redundant = holding and holding.members == 1 and process_set.rank() != 0
    own = bundles.pack(None if is_redundant else holding)
    gather = Collective(ALLGATHER, "shares.all", process_set)
    sizes, data = gather.on_arrays([np.array([own.size], np.int64), own])
    return assemble(np.split(data, np.cumsum(sizes)[:-1]))


def assemble(packed: Iterable[bundles.Bundle]) -> list[Part]:
    """The whole state, on the CPU, from bundles that each have a Holding or None."""
    holdings: list[Holding] = [*filter(None, (bundles.unpack(it, False) for it in packed))]
    holdings = [it for it in holdings if it.stamp == holdings[0].stamp]
    require_all(holdings[0].members if holdings else 1, (it.member for it in holdings))
    return join(part for it in holdings for part in it.parts)
