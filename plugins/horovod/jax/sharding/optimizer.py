"""Reduces the gradients to their owners, has each update its share, and gathers the updates."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from horovod.common.gradients import Reduction
from horovod.common.process_sets import global_process_set
from horovod.jax.collectives import in_key_order, paths_of, to_array
from horovod.jax.primitive import wait_for_compiled_calls
from horovod.jax.sharding import moving
from horovod.jax.sharding.plan import Plan, present_plan, take_rows
from horovod.jax.sharding.program import Program
from horovod.jax.sharding.running import Run
from horovod.jax.sharding.share import Share, deal_of_leaf, is_share, require_one_state
from horovod.jax.sharding.tracing import TracedUpdate


def _stamp_of(origin: Iterable[Any]) -> Any:
    """A sum of integers, which is the same in any order of adding."""
    total = jnp.uint32(0)
    for leaf in origin:
        numbers = jnp.real(to_array(leaf)).astype(jnp.float32)
        total = total * 31 + jax.lax.bitcast_convert_type(numbers, jnp.uint32).sum(dtype=jnp.uint32)
    return jnp.stack([total, jnp.uint32(0)])


def _dealt_leaves(plan: Plan) -> list[int]:
    return [leaf for leaf, home in enumerate(plan.layout.homes) if home is not None]


def _cut(plan: Plan, leaves: list[Any], stamp: Any) -> list[Any]:
    results = [*leaves]
    for number, leaf in enumerate(_dealt_leaves(plan)):
        array, deal = jnp.asarray(leaves[leaf]), deal_of_leaf(plan, leaf)
        rows = deal.rows_of(plan.member)
        part = None if rows is None else take_rows(array.reshape(deal.shape), rows)
        results[leaf] = Share.of(plan, leaf, part, array.dtype, None if number else stamp)
    return results


class ShardedOptimizer:
    """Where nothing is reduced, as outside the process set, the state is the plain one."""

    def __init__(self, inner: Any, reduction: Reduction) -> None:
        self._inner, self._reduction = inner, reduction

    def init(self, params: Any, **extra: Any) -> Any:
        if not self._reduction.needed:
            return self._inner.init(params)
        arrays, _, rebuild = in_key_order(params)
        plan = self._plan_for(jax.eval_shape(self._inner.init, params), params, extra)
        whole = Program(lambda *it: in_key_order(self._inner.init(rebuild(it)))[0], arrays)
        _, needed = whole.needed_for([whole.outputs[leaf] for leaf in _dealt_leaves(plan)])
        # Unless the state starts from the parameters, the ranks may broadcast those later.
        origin = [place for place, value in enumerate(whole.inputs) if value in needed]

        def make(arrays: list[Any]) -> Any:
            leaves, _, rebuild_state = in_key_order(self._inner.init(rebuild(arrays)))
            return rebuild_state(_cut(plan, leaves, _stamp_of(arrays[it] for it in origin)))

        # Compiled, so that the whole state never exists.
        return jax.jit(make, keep_unused=True)(arrays)

    def shard_state(self, state: Any, params: Any, **extra: Any) -> Any:
        leaves, _, rebuild = in_key_order(state)
        if any(map(is_share, leaves)):
            raise ValueError("this state is sharded already")
        if not self._reduction.needed:
            return state
        plan = self._plan_for(state, params, extra)
        return rebuild(jax.jit(lambda it: _cut(plan, it, _stamp_of(it)))(leaves))

    def full_state(self, tree: Any) -> Any:
        leaves, _, rebuild = in_key_order(tree)
        if not (shares := [*filter(is_share, leaves)]):
            return tree
        if isinstance(shares[0].part, jax.core.Tracer):
            raise ValueError("call full_state() outside jit")
        process_set = self._reduction.process_set
        wait_for_compiled_calls()
        require_one_state(shares, process_set)
        for share in shares:
            share.check(share.plan)
        arrays = [moving.widen(it.part, it.deal, it.plan.member, it.part.dtype) for it in shares]
        deals = [it.deal for it in shares]
        wholes = iter(moving.gather(arrays, deals, "state", process_set, paths_of(tree)))
        return rebuild(
            next(wholes).reshape(it.whole_shape) if is_share(it) else it for it in leaves
        )

    def update(self, gradients: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        """It also takes the plain optimizer's state, or some leaves of that."""
        traced, process_set = (
            self._trace(gradients, state, params, extra),
            self._reduction.process_set,
        )
        plan = present_plan(traced.layout, process_set)
        run = Run(traced.program, traced.placement, plan, process_set)
        stamp = self._give_state(traced, plan, run)
        for value, weight in zip(traced.weight_inputs, traced.weights, strict=True):
            run.give(value, weight)
        reduced = self._give_gradients(traced, plan, run)
        run.compute()

        outputs, homes = traced.leaf_outputs, plan.layout.homes
        common = [value for value, home in zip(outputs, homes, strict=True) if home is None]
        wholes = run.gather([*common, *traced.update_outputs], spares=reduced)
        leaves, stamp = [], stamp + jnp.array([0, 1], jnp.uint32)
        for leaf, (value, home) in enumerate(zip(outputs, homes, strict=True)):
            if home is None:
                leaves.append(wholes.pop(0))
            else:
                dtype = traced.program.types[value].dtype
                leaves.append(Share.of(plan, leaf, run.part(value, home), dtype, stamp))
                stamp = None
        return traced.rebuild_updates(wholes), traced.rebuild_state(leaves)

    def _give_state(self, traced: TracedUpdate, plan: Plan, run: Run) -> Any:
        """Returns the stamp."""
        for share in traced.shares:
            share.check(plan)
        for place, (value, leaf) in enumerate(zip(traced.leaf_inputs, traced.leaves, strict=True)):
            if not is_share(leaf):
                run.give(value, jnp.asarray(leaf))
            elif leaf.leaf == place:
                run.give_part(value, leaf.part)
            else:
                raise ValueError("a share can't move to another place in the optimizer's state")
        dealt = (traced.leaves[it] for it in _dealt_leaves(plan))
        stamp = _stamp_of(it for it in dealt if not is_share(it))
        return sum((it.stamp for it in traced.shares if it.stamp is not None), stamp)

    def _give_gradients(self, traced: TracedUpdate, plan: Plan, run: Run) -> dict[int, Any]:
        """Returns the reduced ones, by parameter. Those of frozen parameters are not sent."""
        inputs, gradients = traced.gradient_inputs, traced.gradients
        sent = [home for home in sorted(plan.deals) if inputs[home] in traced.placement.needed]
        arrays, deals = [gradients[it] for it in sent], [plan.deals[it] for it in sent]
        arrays = moving.reduce(arrays, deals, self._reduction, plan.checksum)
        reduced = dict(zip(sent, arrays, strict=True))
        for home, value in enumerate(inputs):
            if value in traced.placement.needed:
                run.give(value, reduced.get(home, gradients[home]))
        return reduced

    def _trace(self, gradients: Any, state: Any, params: Any, extra: Any) -> TracedUpdate:
        process_set = self._reduction.process_set
        ranks = None if process_set is global_process_set else tuple(process_set.ranks)
        update = functools.partial(self._inner.update, **extra)
        return TracedUpdate(update, gradients, state, params, ranks)

    def _plan_for(self, state: Any, params: Any, extra: dict[str, Any]) -> Plan:
        """From a made-up update. The one keyword that Optax's optimizers often need is `value`."""
        import optax

        gradients = params.fast if isinstance(params, optax.LookaheadParams) else params
        try:
            traced = self._trace(gradients, state, params, extra)
        except TypeError as error:
            try:
                traced = self._trace(gradients, state, params, {"value": 0.0} | extra)
            except TypeError:
                raise TypeError(
                    f"a sharded optimizer traces update() to lay out its state, and that failed: "
                    f"{error}. If update() needs keyword arguments, give examples of them here"
                ) from error
        return present_plan(traced.layout, self._reduction.process_set)
