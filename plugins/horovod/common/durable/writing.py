"""Writes one commit. The ranks that have the same folder are a team, and its first is the leader.

A commit is the leader's state. Each other rank copies a share of its own tensors, sends the leader
their checksums, writes them, and sends word of its file. The leader writes what is left: its own
share, and each tensor whose checksum differs, such as a batch norm's statistics.

They use sends and receives, which mean the same whatever the training thread does meanwhile.
"""

import contextlib
import heapq
import os
import pickle
from array import array
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from horovod.common._native import Session
from horovod.common.array_kinds import KINDS, HostArray, describe_arrays
from horovod.common.constants import GLOBAL_SET_ID
from horovod.common.durable import commits
from horovod.common.durable.commits import Commits
from horovod.common.durable.packing import TensorNames
from horovod.common.exceptions import HorovodInternalError

_CHANNEL = b"hvd.state"
_SHARE = "share.safetensors"


class NotFinite(Exception):
    """Its argument is the tensor's name."""


class Contents(NamedTuple):
    """A commit in memory. It holds until the state's next save."""

    checkpoint: dict[str, Any]  # What an ordinary checkpoint would hold.
    # Gives what else the state's class needs to resume, as plain data. Any thread may call it.
    extras: Callable[[], dict[str, Any]]
    kinds: dict[str, str]  # What each of the state's values is, such as "a module".
    models: tuple[str, ...] = ()  # The values whose arrays have the same shapes in every run.
    # Further values of the checkpoint, which take work to make. Only a leader's writer asks.
    later: tuple[tuple[str, Callable[[], Any]], ...] = ()

    def outline(self) -> dict[str, str]:
        """What tells this model from another."""
        return self.kinds | describe_arrays(
            {name: self.checkpoint.get(name) for name in self.models}
        )

    def joined(self, other: "Contents") -> "Contents":
        return Contents(
            self.checkpoint | other.checkpoint,
            lambda: self.extras() | other.extras(),
            self.kinds | other.kinds,
            self.models + other.models,
            self.later + other.later,
        )


class Team(NamedTuple):
    session: Session
    tag: int
    rank: int
    shares: dict[int, Path]  # Each rank's folder for its share. The leader comes first.

    @property
    def leader(self) -> int:
        return next(iter(self.shares))

    def alone(self) -> "Team":
        return self._replace(shares={self.rank: self.shares[self.rank]})

    def tell_leader(self, value: Any) -> None:
        payload = pickle.dumps(value)
        for part in array("q", [len(payload)]), payload:
            self.session.send(part, self.leader, self.tag, _CHANNEL, GLOBAL_SET_ID).wait()

    def release_others(self) -> None:
        for rank in list(self.shares)[1:]:
            self.session.send(b".", rank, self.tag, _CHANNEL, GLOBAL_SET_ID).wait()

    def await_release(self) -> None:
        """A process that ends takes its share with it, so it stays until the leader has that."""
        self.session.receive(array("B", [0]), self.leader, self.tag, _CHANNEL, GLOBAL_SET_ID).wait()

    def hear_others(self) -> dict[int, Any]:
        def receive(rank: int, numbers: "array[int]") -> "array[int]":
            self.session.receive(numbers, rank, self.tag, _CHANNEL, GLOBAL_SET_ID).wait()
            return numbers

        sizes = {rank: receive(rank, array("q", [0]))[0] for rank in list(self.shares)[1:]}
        return {r: pickle.loads(receive(r, array("B", [0]) * size)) for r, size in sizes.items()}


def _deal(tensors: Mapping[str, Any], team: Team) -> list[str]:
    """This rank's share. The largest tensor goes first, each to the rank with the least so far."""
    loads, own = [(0, rank) for rank in team.shares], []
    for name, tensor in sorted(tensors.items(), key=lambda it: (-it[1].nbytes, it[0])):
        if "float" not in KINDS[type(tensor)].dtype_name(tensor):
            continue  # Counters and orders of samples are small, and often the rank's own.
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + tensor.nbytes, rank))
        if rank == team.rank:
            own.append(name)
    return own


def _identify(tensor: Any) -> tuple[Any, ...]:
    kind = KINDS[type(tensor)]
    return *kind.survey(tensor), kind.dtype_name(tensor), tuple(tensor.shape)


def _on_host(
    tensors: Mapping[str, Any], names: Collection[str], private: bool
) -> dict[str, HostArray]:
    return {name: KINDS[type(tensors[name])].to_host(tensors[name], private) for name in names}


def write_share(contents: Contents, team: Team, give_back: Callable[[], None]) -> None:
    """For the other ranks. The leader reports their errors."""
    offer, share = {}, {}
    # Whatever goes wrong here, the leader must hear, and then writes this share itself.
    with contextlib.suppress(Exception):
        tensors = TensorNames(contents.checkpoint).tensors
        share = _on_host(tensors, _deal(tensors, team), private=True)
        offer = {name: _identify(tensors[name]) for name in share}
    give_back()
    team.tell_leader(offer)
    result: Any = None
    try:
        if offer:
            team.shares[team.rank].mkdir(exist_ok=True)
            result = commits.write_tensors(team.shares[team.rank] / _SHARE, share)
    except Exception as error:
        result = OSError(f"on rank {team.rank}: {error}")
    team.tell_leader(result)
    team.await_release()


class Draft(NamedTuple):
    """All that the leader needs once it has given the commit back."""

    values: bytes
    own: dict[str, HostArray]
    writers: dict[str, int]  # The rank of each tensor.
    outline: dict[str, str]


def _draft(contents: Contents, team: Team, finite: set[str], private: bool) -> Draft:
    try:
        checkpoint = contents.checkpoint | {name: make() for name, make in contents.later}
        names = TensorNames(checkpoint)
        named = set(names.tensors)
        values = names.pack({"checkpoint": checkpoint, "extras": contents.extras()})
        identities = {name: _identify(tensor) for name, tensor in names.tensors.items()}
    finally:
        offers = team.hear_others()
    for name, (_, is_finite, *_) in identities.items():
        if not is_finite and name in finite:
            raise NotFinite(name)
    finite.update(name for name, it in identities.items() if it[1] and name in named)
    writers = dict.fromkeys(identities, team.rank)
    for rank, offer in offers.items():
        writers |= {name: rank for name in offer if offer[name] == identities.get(name)}
    own = [name for name, rank in writers.items() if rank == team.rank]
    return Draft(values, _on_host(names.tensors, own, private), writers, contents.outline())


class Leader(NamedTuple):
    commits: Commits
    origin: dict[str, str]  # The outline with which the program began.
    # The tensors that must be finite, since they have been. The others may be masks or the like.
    finite: set[str]

    def note_finite(self, contents: Contents) -> None:
        tensors = TensorNames(contents.checkpoint).tensors
        self.finite.update(name for name, it in tensors.items() if _identify(it)[1])

    def write(
        self, contents: Contents, team: Team, number: int, give_back: Callable[[], None] | None
    ) -> None:
        """Without `give_back` the commit is kept throughout, which saves a copy."""
        try:
            self._write(contents, team, number, give_back)
        finally:
            self._discard_shares(team)
            with contextlib.suppress(HorovodInternalError):
                team.release_others()
        self.commits.prune()

    def _write(
        self, contents: Contents, team: Team, number: int, give_back: Callable[[], None] | None
    ) -> None:
        files: dict[str, Any] = {}
        with contextlib.ExitStack() as unless_done:
            try:
                draft = _draft(contents, team, self.finite, private=give_back is not None)
                if give_back:
                    give_back()
                place = self.commits.begin(number)
                unless_done.callback(commits.discard, place)
                files[commits.VALUES] = commits.write_bytes(place / commits.VALUES, draft.values)
                own = _file_of(team.rank)
                files[own] = commits.write_tensors(place / own, draft.own)
            finally:
                if give_back:
                    give_back()
                results = team.hear_others()
            for rank in sorted(set(draft.writers.values()) - {team.rank}):
                if isinstance(results[rank], OSError):
                    raise results[rank]
                os.rename(team.shares[rank] / _SHARE, place / _file_of(rank))
                files[_file_of(rank)] = results[rank]
            tensors = {name: _file_of(rank) for name, rank in draft.writers.items()}
            outlines = {"origin": self.origin, "outline": draft.outline}
            self.commits.finish(place, number, {"files": files, "tensors": tensors, **outlines})
            unless_done.pop_all()

    def _discard_shares(self, team: Team) -> None:
        for folder in team.shares.values():
            with contextlib.suppress(OSError):
                (folder / _SHARE).unlink()


def _file_of(rank: int) -> str:
    return f"rank-{rank}.safetensors"
