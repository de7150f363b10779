"""Traces an optimizer's update for the whole model, and finds the layout of its state."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from horovod.jax.calls import as_array
from horovod.jax.collectives import in_key_order, paths_of
from horovod.jax.sharding.placing import Placement
from horovod.jax.sharding.plan import Layout
from horovod.jax.sharding.program import Program
from horovod.jax.sharding.share import Share, is_share


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _whole_type(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.whole_shape, leaf.part.dtype) if is_share(leaf) else leaf


class TracedUpdate:
    """The program takes the gradients, the state's leaves and those parameters that have gradients.

    It returns the state's new leaves, and then the updates.
    """

    rebuild_updates: Callable[[Any], Any]
    rebuild_state: Callable[[Any], Any]

    def __init__(
        self,
        update: Callable[[Any, Any, Any], Any],
        gradients: Any,
        state: Any,
        params: Any,
        ranks: tuple[int, ...] | None,
    ) -> None:
        leaves, _, rebuild_gradients = in_key_order(gradients)
        self.gradients = [*map(as_array, leaves)]
        self._names, self._paths, self._ranks = paths_of(gradients), paths_of(state), ranks
        self._shapes = [it.shape for it in self.gradients]
        # An empty parameter has no owner.
        self._places = {it: n for n, it in enumerate(self._names) if math.prod(self._shapes[n])}
        self.leaves, _, rebuild_state = in_key_order(state)
        weights, _, rebuild_params = in_key_order(params)
        homes_of_weights = {
            place: home
            for place, (path, it) in enumerate(zip(paths_of(params), weights, strict=True))
            if _is_array(it) and (home := self._namesake(path, it.shape)) is not None
        }
        self.weights = [weights[place] for place in homes_of_weights]

        def flat_update(*arrays: Any) -> list[Any]:
            given, held, traced = self._split(arrays)
            replaced = dict(enumerate(weights)) | dict(zip(homes_of_weights, traced, strict=True))
            updates, new_state = update(
                rebuild_gradients(given), rebuild_state(held), rebuild_params(replaced.values())
            )
            new_leaves, _, self.rebuild_state = in_key_order(new_state)
            shapes = [*map(jnp.shape, held)], [*map(jnp.shape, new_leaves)]
            if paths_of(new_state) != self._paths or shapes[0] != shapes[1]:
                raise NotImplementedError(
                    "this optimizer can't be sharded: an update changes the shapes or the "
                    "structure of its state"
                )
            results, _, self.rebuild_updates = in_key_order(updates)
            return [*new_leaves, *results]

        arguments = [*self.gradients, *map(_whole_type, self.leaves), *self.weights]
        self.program = program = Program(flat_update, arguments)
        self.gradient_inputs, self.leaf_inputs, self.weight_inputs = self._split(program.inputs)
        self.leaf_outputs = program.outputs[: len(self.leaves)]
        self.update_outputs = program.outputs[len(self.leaves) :]
        homes = dict(zip(self.weight_inputs, homes_of_weights.values(), strict=True))
        homes |= {it: n for n, it in enumerate(self.gradient_inputs) if program.size(it)}
        try:
            self.layout, self.placement = self._settle(dict(homes), guesses=True)
        except NotImplementedError:
            # Adam's "mu/w" belongs to the parameter "w", even if there is one named "mu/w".
            self.layout, self.placement = self._settle(homes, guesses=False)

    @property
    def shares(self) -> list[Share]:
        return [*filter(is_share, self.leaves)]

    def _split(self, inputs: Any) -> tuple[Any, Any, Any]:
        first, second = len(self.gradients), len(self.gradients) + len(self.leaves)
        return inputs[:first], inputs[first:second], inputs[second:]

    def _namesake(self, path: str, shape: tuple[int, ...], guesses: bool = True) -> int | None:
        """The parameter of that shape whose path ends `path`. If several do, guess the longest."""
        keys = path.split("/")
        found = (self._places.get("/".join(keys[start:])) for start in range(len(keys) + 1))
        fitting = [it for it in found if it is not None and self._shapes[it] == shape]
        return fitting[0] if fitting and (guesses or len(fitting) == 1) else None

    def _settle(self, homes: dict[int, int], guesses: bool) -> tuple[Layout, Placement]:
        """A leaf's home is its namesake, or else the home of its new value. Scalars have none."""
        program, size = self.program, self.program.size
        whole = {place for place, shape in enumerate(self._shapes) if math.prod(shape) == 1}
        for path, value in zip(self._paths, self.leaf_inputs, strict=True):
            home = self._namesake(path, program.shape(value), guesses)
            if size(value) > 1 and home is not None:
                homes[value] = home
        # This update may need less than the one for which the state was sharded.
        if self.shares and (earlier := self.shares[0].plan.layout).names == tuple(self._names):
            whole.update(earlier.whole)
            known = zip(self.leaf_inputs, earlier.homes, strict=False)
            homes |= {value: home for value, home in known if home is not None}
        names = [repr(it) for it in self._names]
        while True:
            placement, before = Placement(program, names, homes, whole), (len(homes), len(whole))
            whole = placement.whole
            for path, old, new in zip(
                self._paths, self.leaf_inputs, self.leaf_outputs, strict=True
            ):
                if size(new) > 1 and (home := placement.homes.get(new)) is not None:
                    if homes.setdefault(old, home) != home:
                        raise NotImplementedError(
                            f"this optimizer can't be sharded: {path!r} in its state belongs to "
                            f"both {names[home]} and {names[homes[old]]}"
                        )
                    if program.shape(new) != self._shapes[home]:
                        whole.add(home)
            if (len(homes), len(whole)) == before:
                break
        layout = Layout(
            tuple(self._names),
            tuple(self._shapes),
            tuple(sorted(whole)),
            tuple(map(homes.get, self.leaf_inputs)),
            tuple(map(program.shape, self.leaf_inputs)),
            self._ranks,
        )
        return layout, placement
