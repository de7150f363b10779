"""Elastic training with JAX."""

import functools
import re
from typing import Any, NamedTuple

import jax
import numpy as np

from horovod.common import basics
from horovod.common.durable.writing import Contents
from horovod.common.elastic import ObjectState
from horovod.common.elastic_variables import from_rank_0, run
from horovod.common.matching import count_namesakes
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.snapshot import retake
from horovod.common.state import overwrites_commit
from horovod.jax.collectives import from_array, key_impl_of, to_array
from horovod.jax.primitive import wait_for_compiled_calls

__all__ = ["JaxState", "run"]


def _views(tree: Any) -> list[Any]:
    return [np.asarray(to_array(leaf)) for leaf in jax.tree.leaves(tree)]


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

    @staticmethod
    def of(tree: Any, spoiled: "_Snapshot | None" = None) -> "_Snapshot":
        """Takes over the memory of `spoiled`, as far as that fits."""
        pairs, structure = jax.tree_util.tree_flatten_with_path(tree)
        return _Snapshot(
            structure,
            [jax.tree_util.keystr(path) for path, _ in pairs],
            [key_impl_of(leaf) for _, leaf in pairs],
            retake(spoiled and spoiled.arrays, _views(tree)),
        )

    def by_path(self) -> dict[str, Any]:
        """With paths such as "dense/kernel"."""
        return dict(zip(_plain_paths(tuple(self.paths)), self.arrays, strict=True))

    def tree(self) -> Any:
        # Copies, since JAX may take over an array's memory, and a donation then changes it.
        leaves = map(from_array, map(np.copy, self.arrays), self.key_impls)
        return jax.tree.unflatten(self.structure, list(leaves))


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

    def commit(self) -> None:
        wait_for_compiled_calls()
        super().commit()

    @overwrites_commit
    def save(self) -> None:
        self._snapshots = {
            name: _Snapshot.of(getattr(self, name), old) for name, old in self._snapshots.items()
        }
        super().save()

    def restore(self) -> None:
        self._set_trees()
        super().restore()

    @overwrites_commit
    def sync(self) -> None:
        """Takes rank 0's trees, whatever this rank's own structures, shapes and names."""
        wait_for_compiled_calls()
        own = self._take_snapshots()
        structures = self._structures_of_rank_0(own)
        leaves = {name: (each.paths, each.key_impls) for name, each in own.items()}
        leaves = broadcast_object(leaves, name="elastic.leaves")
        arrays = from_rank_0({(name, i): x for name in own for i, x in enumerate(own[name].arrays)})
        for name in own.keys() - leaves.keys():
            delattr(self, name)
        super().sync()
        self._snapshots = {
            name: _Snapshot(
                structures[name], paths, impls, [arrays[name, i] for i in range(len(paths))]
            )
            for name, (paths, impls) in leaves.items()
        }
        self._set_trees()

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

        return Contents(
            {name: each.by_path() for name, each in snapshots.items()},
            lambda: {"trees": {name: describe(name, each) for name, each in snapshots.items()}},
            dict.fromkeys(snapshots, "a pytree"),
            tuple(snapshots),
        ).joined(super()._contents())

    def _resume(self, checkpoint: dict[str, Any], extras: dict[str, Any]) -> None:
        for name, (structure, paths, key_impls) in extras["trees"].items():
            structure = self._snapshots[name].structure if structure is None else structure
            arrays = [*checkpoint.pop(name).values()]
            self._snapshots[name] = _Snapshot(structure, paths, key_impls, arrays)
        self._set_trees()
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

    def _set_trees(self) -> None:
        vars(self).update({name: snapshot.tree() for name, snapshot in self._snapshots.items()})
