"""Elastic training with JAX."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from horovod.common import basics
from horovod.common.array_kinds import describe_arrays
from horovod.common.durable.writing import Contents
from horovod.common.elastic import ObjectState
from horovod.common.elastic_variables import from_rank_0, run
from horovod.common.matching import count_namesakes
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.shares.vault import Vault
from horovod.common.snapshot import retake
from horovod.common.state import overwrites_commit
from horovod.jax.collectives import from_array, key_impl_of, to_array
from horovod.jax.primitive import wait_for_compiled_calls
from horovod.jax.sharding.keeping import Shares, Slot, arrays_of
from horovod.jax.sharding.share import Share, is_share

__all__ = ["JaxState", "run"]


def _views(tree: Any) -> list[Any]:
    """A share's rows are kept elsewhere, so an empty array stands for it."""
    leaves = jax.tree.leaves(tree, is_share)
    return [np.empty(0) if is_share(it) else np.asarray(to_array(it)) for it in leaves]


def _key(name: str, place: int) -> str:
    """Of a share in the state's tree of that name."""
    return f"{name}/{place}"


@functools.lru_cache(maxsize=64)
def _plain_paths(paths: tuple[str, ...]) -> list[str]:
    plain = ("/".join(re.findall(r"[^][.']+", path)) for path in paths)
    return [f"{path}#{number}" if number else path for path, number in count_namesakes(plain)]


class _Snapshot(NamedTuple):
    """A pytree in host memory. The lists have an entry for each leaf."""

    structure: Any
    paths: list[str]
    key_impls: list[Any]
    arrays: list[Any]
    slots: dict[int, Slot]  # For the leaves that are shares.

    @staticmethod
    def of(tree: Any, spoiled: "_Snapshot | None" = None) -> "_Snapshot":
        """Takes over the memory of `spoiled`, as far as that fits."""
        pairs, structure = jax.tree_util.tree_flatten_with_path(tree, is_share)
        return _Snapshot(
            structure,
            [jax.tree_util.keystr(path) for path, _ in pairs],
            [key_impl_of(leaf) for _, leaf in pairs],
            retake(spoiled and spoiled.arrays, _views(tree)),
            {place: Slot.of(leaf) for place, (_, leaf) in enumerate(pairs) if is_share(leaf)},
        )

    def by_path(self, wholes: Mapping[int, Any] | None = None) -> dict[str, Any]:
        """With paths such as "dense/kernel". Without their `wholes`, shares are left out."""
        arrays = dict(enumerate(self.arrays)) | dict(wholes or {})
        paths = enumerate(_plain_paths(tuple(self.paths)))
        return {path: arrays[place] for place, path in paths if wholes or place not in self.slots}

    def tree(self, name: str, rows: Mapping[str, Any]) -> Any:
        # Copies, since JAX may take over an array's memory, and a donation then changes it.
        leaves = [*map(from_array, map(np.copy, self.arrays), self.key_impls)]
        for place, slot in self.slots.items():
            leaves[place] = slot.filled(rows.get(_key(name, place)))
        return jax.tree.unflatten(self.structure, leaves)


def _trees(snapshots: Mapping[str, _Snapshot], rows: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each.tree(name, rows) for name, each in snapshots.items()}


def _outline(structure: Any) -> Any:
    """The types and nesting of a pytree's nodes, without static fields, which may be functions."""
    node = structure.node_data()
    return node and (node[0].__name__, [_outline(child) for child in structure.children()])


class JaxState(ObjectState):
    """Its keyword arguments become attributes: pytrees of arrays, or plain Python values."""

    def __init__(self, **kwargs: Any) -> None:
        trees = {
            name: value
            for name, value in kwargs.items()
            if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        }
        plain = {name: value for name, value in kwargs.items() if name not in trees}
        vars(self).update(trees)
        super().__init__(broadcast_object, basics.rank, **plain)
        self._snapshots = {name: _Snapshot.of(tree) for name, tree in trees.items()}
        self._first_paths = {name: each.paths for name, each in self._snapshots.items()}
        self._shares = Shares(self._find_shares)
        self._shares.save()

    def commit(self) -> None:
        wait_for_compiled_calls()
        super().commit()

    @overwrites_commit
    def save(self) -> None:
        self._snapshots = {
            name: _Snapshot.of(getattr(self, name), old) for name, old in self._snapshots.items()
        }
        self._shares.save()
        super().save()

    def restore(self) -> None:
        vars(self).update(_trees(self._snapshots, self._shares.restore()))
        super().restore()

    @overwrites_commit
    def sync(self) -> None:
        """Takes rank 0's trees, whatever this rank's own structures, shapes and names."""
        wait_for_compiled_calls()
        own = self._take_snapshots()
        structures = self._structures_of_rank_0(own)
        leaves = {name: (each.paths, each.key_impls, each.slots) for name, each in own.items()}
        leaves = broadcast_object(leaves, name="elastic.leaves")
        arrays = from_rank_0({(name, i): x for name in own for i, x in enumerate(own[name].arrays)})
        snapshots = {
            name: _Snapshot(
                structures[name],
                paths,
                impls,
                [arrays[name, i] for i in range(len(paths))],
                {place: slot.dealt_now() for place, slot in slots.items()},
            )
            for name, (paths, impls, slots) in leaves.items()
        }
        slots = {_key(n, i): it for n, each in snapshots.items() for i, it in each.slots.items()}
        trees = _trees(snapshots, self._shares.redeal(slots))
        if slots:
            self._stage_trees(trees, snapshots)
        for name in own.keys() - leaves.keys():
            delattr(self, name)
        super().sync()
        self._snapshots = snapshots
        vars(self).update(trees)
        self._shares.save()

    def _stage_trees(self, trees: dict[str, Any], snapshots: dict[str, _Snapshot]) -> None:
        """Until all collectives are through, a failure must find the last commit as it was."""
        vars(self).update(trees)
        saved, self._snapshots = self._snapshots, snapshots  # They say which attributes are trees.
        try:
            self._stage_shares(is_commit=False)
        finally:
            self._snapshots = saved

    def _find_shares(self) -> dict[str, Share]:
        return {
            _key(name, place): leaf
            for name in sorted(self._snapshots)
            for place, leaf in enumerate(jax.tree.leaves(getattr(self, name), is_share))
            if is_share(leaf)
        }

    def _vaults(self) -> list[Vault]:
        return [self._shares.vault] if self._find_shares() else []

    def _stage_shares(self, is_commit: bool, on_every_host: bool = False) -> None:
        self._shares.begin_stage()
        super()._stage_shares(is_commit, on_every_host)

    def _arrays_now_and_saved(self) -> tuple[Any, Any]:
        saved = self._snapshots.items()
        now = {name: each._replace(arrays=_views(getattr(self, name))) for name, each in saved}
        return (
            {name: it.by_path() for name, it in now.items() if len(it.arrays) == len(it.paths)},
            {name: each.by_path() for name, each in saved},
        )

    def _contents(self) -> Contents:
        snapshots = self._snapshots

        def describe(name: str, it: _Snapshot) -> tuple[Any, ...]:
            # A structure may not pickle, so it is stored only if the program lacks it at its start.
            structure = None if it.paths == self._first_paths.get(name) else it.structure
            return structure, it.paths, [impl and str(impl) for impl in it.key_impls]

        def whole(name: str) -> dict[str, Any]:
            arrays, each = arrays_of(assemble() if assemble else ()), snapshots[name]
            shapes = {place: slot.outline().shape for place, slot in each.slots.items()}
            return each.by_path({i: arrays[_key(name, i)].reshape(it) for i, it in shapes.items()})

        # A folder holds the plain optimizer's state, so it serves any size, sharded or not.
        assemble = self._shares.vault.assembler()
        outlines = {
            name: each.by_path({place: slot.outline() for place, slot in each.slots.items()})
            for name, each in snapshots.items()
            if each.slots
        }
        return Contents(
            {name: each.by_path() for name, each in snapshots.items()},
            lambda: {"trees": {name: describe(name, each) for name, each in snapshots.items()}},
            dict.fromkeys(snapshots, "a pytree") | describe_arrays(outlines),
            tuple(snapshots),
            tuple((name, functools.partial(whole, name)) for name in outlines),
        ).joined(super()._contents())

    def _resume(self, checkpoint: dict[str, Any], extras: dict[str, Any]) -> None:
        rows = {}
        for name, (structure, paths, key_impls) in extras["trees"].items():
            own = self._snapshots.get(name)
            arrays, slots = [*checkpoint.pop(name).values()], {}
            # Rank 0 holds all shares until sync(). An update shards the leaves that do not fit.
            for place, slot in own.slots.items() if own and own.paths == paths else ():
                if arrays[place].shape == slot.outline().shape:
                    slots[place] = slot.for_one_member(arrays[place].dtype)
                    rows[_key(name, place)] = arrays[place].reshape(slots[place].deal.shape)
                    arrays[place] = np.empty(0)
            structure = self._snapshots[name].structure if structure is None else structure
            self._snapshots[name] = _Snapshot(structure, paths, key_impls, arrays, slots)
        vars(self).update(_trees(self._snapshots, rows))
        self._shares.save()
        super()._resume(checkpoint, extras)

    def _structures_of_rank_0(self, own: dict[str, _Snapshot]) -> dict[str, Any]:
        """A rank keeps each structure that fits, since its static fields may not pickle."""
        outlines = {name: (each.paths, _outline(each.structure)) for name, each in own.items()}
        wanted = broadcast_object(outlines, name="elastic.outlines")
        lacking = {name for name in wanted if outlines.get(name) != wanted[name]}
        asked_for = set().union(*allgather_object(lacking, name="elastic.lacking"))
        sent = {name: own[name].structure for name in asked_for if basics.rank() == 0}
        sent = broadcast_object(sent, name="elastic.structures")
        return {name: sent[name] if name in lacking else own[name].structure for name in wanted}

    def _take_snapshots(self) -> dict[str, _Snapshot]:
        return {name: _Snapshot.of(getattr(self, name)) for name in self._snapshots}
