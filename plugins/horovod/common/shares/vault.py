"""Keeps the committed shares of one optimizer's state, each on two ranks.

After a failure the job goes on from rank 0's last commit. Another rank may be one commit ahead of
that, or one behind. So a commit has two steps. In stage() all ranks copy and exchange their shares,
and overwrite no commit that a rank might go back to. Then save() only notes which copies count.
"""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence

from horovod.common.agreement import on_any_rank
from horovod.common.launchers import host_name
from horovod.common.objects import allgather_object
from horovod.common.runtime import runtime
from horovod.common.shares import bundles, trading
from horovod.common.shares.parts import Holding, Part


@dataclasses.dataclass(eq=False)
class _Copies:
    """This rank's part in one commit."""

    stamp: Hashable  # That of its own holding. None if it has none.
    own: bundles.Bundle | None
    others: list[tuple[Hashable, bundles.Bundle]]

    def with_stamp(self, stamp: Hashable) -> list[bundles.Bundle]:
        pairs = [(self.stamp, self.own), *self.others]
        return [bundle for its, bundle in pairs if its == stamp and bundle is not None]


def _ranks_by_host(hosts: Sequence[str]) -> list[list[int]]:
    found = collections.defaultdict(list)
    for rank, host in enumerate(hosts):
        found[host].append(rank)
    return list(found.values())


def buddies(hosts: Sequence[str]) -> list[int]:
    """For each rank, who keeps its second copy: a rank on the next host, or else the next rank."""
    groups, found = _ranks_by_host(hosts), {}
    for group, following in zip(groups, groups[1:] + groups[:1], strict=True):
        for place, rank in enumerate(group, start=len(groups) == 1):
            found[rank] = following[place % len(following)]
    return [found[rank] for rank in range(len(hosts))]


class Vault:
    def __init__(self, holding: Callable[[], Holding | None]) -> None:
        """`holding` gives the present share, or None while the state is not in shares."""
        self._holding = holding
        self._saved = _Copies(None, None, [])
        self._staged: _Copies | None = None
        self._kept = [self._saved]

    def stage(self, keepers: Collection[int], on_every_host: bool, is_commit: bool) -> None:
        """A collective. The `keepers` get all shares, as does one rank `on_every_host`.

        With `is_commit`, a rank that comes here has saved the last commit, so older ones can go.
        """
        holding, rank = self._holding(), runtime.topology.rank
        own = host_name(), holding.stamp if holding else None
        hosts, stamps = zip(*allgather_object(own, "shares.staged"), strict=True)
        spares = self._drop_unsaved() if is_commit else []
        staged = self._pack(holding, spares)
        if on_every_host:
            keepers = {*keepers, *(ranks[0] for ranks in _ranks_by_host(hosts))}
        second = buddies(hosts)
        senders = [
            other
            for other, stamp in enumerate(stamps)
            if other != rank and stamp is not None and (rank in keepers or second[other] == rank)
        ]
        recipients = {second[rank], *keepers} - {rank}
        outgoing = {} if staged.own is None else dict.fromkeys(recipients, staged.own)
        received = bundles.exchange(outgoing, senders, spares)
        staged.others = [(stamps[sender], bundle) for sender, bundle in received.items()]
        self._staged = staged
        self._kept.append(staged)
        on_any_rank("shares.arrived", True)

    def save(self) -> None:
        """Without stage() before it, this rank's share has no second copy."""
        holding, staged, self._staged = self._holding(), self._staged, None
        stamp = holding.stamp if holding else None
        if staged and staged.stamp == stamp:
            self._saved = staged
        elif self._saved.stamp != stamp:
            if holding and self._saved.others:
                warnings.warn(
                    "save() keeps a sharded optimizer's share only on its own rank, so the job "
                    "would not outlive a loss. Call commit() on all ranks.",
                    stacklevel=2,
                )
            self._saved = self._pack(holding, self._drop_unsaved())
            self._kept.append(self._saved)

    def unstage(self) -> None:
        """For a commit that is given up."""
        self._staged = None

    def clear(self) -> None:
        self._saved, self._staged = _Copies(None, None, []), None
        self._kept = [self._saved]

    def saved(self) -> Holding | None:
        """A copy of this rank's share in the last commit."""
        return None if self._saved.own is None else bundles.unpack(self._saved.own)

    def holdings(self, stamp: Hashable) -> list[Holding]:
        """All that this rank has with that stamp, the present one first, for trading.redeal()."""
        present = self._holding()
        found = {present.member: present} if present and present.stamp == stamp else {}
        has_own = bool(found)
        for copies in self._kept:
            for bundle in copies.with_stamp(stamp):
                if not (has_own and bundle is copies.own):
                    holding = bundles.unpack(bundle)
                    found.setdefault(holding.member, holding)
        return list(found.values())

    def assembler(self) -> Callable[[], list[Part]] | None:
        """On a keeper, the result gives the whole of the last commit. Any thread may call it.

        It holds until the next save(). None if that commit is not in shares.
        """
        saved = self._saved
        if saved.stamp is None:
            return None
        return lambda: trading.assemble(saved.with_stamp(saved.stamp))

    def _pack(self, holding: Holding | None, spares: list[bundles.Bundle]) -> _Copies:
        if holding is None:
            return _Copies(None, None, [])
        return _Copies(holding.stamp, bundles.pack(holding, spares), [])

    def _drop_unsaved(self) -> list[bundles.Bundle]:
        """Returns the memory of the latest that it drops."""
        dropped = [copies for copies in self._kept if copies is not self._saved]
        self._kept = [self._saved]
        if not dropped:
            return []
        own, others = dropped[-1].own, [bundle for _, bundle in dropped[-1].others]
        return others if own is None else [own, *others]
