"""The sharded optimizer's step.

Keras's apply() stays in charge of all that surrounds the update: loss scaling, accumulation, moving
averages and constraints. Those work on whole variables. Clipping, weight decay and the update run
between a reduce-scatter and a gather, on this rank's shares.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from horovod._keras import keras3
from horovod._keras.optimizers import is_sharded, shares_of
from horovod._keras.sharded import backends, kinds, saving
from horovod._keras.sharded.layouts import Layout, Slices, Tensors
from horovod._keras.sharded.shares import Shares, membership
from horovod._keras.versions import adapter
from horovod.common.constants import Min


def mixin_for(optimizer: Any, passes: int, average_passes: bool) -> type:
    kinds.check_class(type(optimizer))
    if optimizer.built:
        kinds.check_variables(type(optimizer), optimizer._trainable_variables)
        kinds.find_slots(type(optimizer), optimizer)
    return keras3.mixin_for(optimizer, passes, average_passes, _Sharded)


class _Sharded(saving.Saving, keras3.Distributed3):
    _hvd_sharded = True
    _hvd_shares: Shares
    _hvd_building: Shares | None = None
    _hvd_originals: dict[Any, Any] = {}  # The _var_key() of each stand-in's variable, by its own.

    def register_local_var(self: Any, var: Any) -> None:
        if self.built and not self._hvd_reduction.is_local(var):
            raise ValueError(
                "with sharded=True, register local variables before the optimizer is built"
            )
        super().register_local_var(var)

    def build(self: Any, variables: Any) -> None:
        if self.built:
            return
        variables = list(variables)
        kinds.check_variables(self._hvd_base, variables)
        with backends.outside_graphs():
            vars(self)["_hvd_building"] = Shares(self, variables)
            super().build(variables)  # type: ignore[misc]
        self._shard()

    def add_variable_from_reference(self: Any, reference_variable: Any, *a: Any, **k: Any) -> Any:
        """Cuts each slot as it is made, so that the whole state is never in memory."""
        slot = super().add_variable_from_reference(reference_variable, *a, **k)  # type: ignore[misc]
        # What Keras's base class makes before it sets `built` is no slot.
        if self._hvd_building and self.built and kinds.has_constant_slots(self._hvd_base):
            place = self._get_variable_index(reference_variable)
            self._hvd_building.cut(len(self._variables) - 1, slot, place, is_constant=True)
        return slot

    def _shard(self: Any) -> None:
        """Cuts the slots of a built optimizer that are still whole."""
        with backends.outside_graphs():
            shares = vars(self).pop("_hvd_building", None) or Shares(
                self, self._trainable_variables
            )
            variables = self.variables
            for index, place in kinds.find_slots(self._hvd_base, self).items():
                shares.cut(index, variables[index], place)
        saving.keep_from_checkpoints(shares)
        vars(self)["_hvd_shares"] = shares

    def _var_key(self, variable: Any) -> Any:
        """A stand-in has the slots and the weight decay of its variable."""
        key = super()._var_key(variable)  # type: ignore[misc]
        return self._hvd_originals.get(key, key)

    @backends.uncompiled
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        grads = list(grads)
        with self._given_reduced(keras3.reduced_by_tape(self._hvd_reduction, grads)):
            dense = [None if it is None else backends.detached(it) for it in grads]
            return super().apply(dense, trainable_variables)

    def _before_apply(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        return grads

    def _before_unscaling(self: Any, grads: list[Any], variables: list[Any]) -> tuple[Any, bool]:
        kinds.check_step(self._hvd_base, self, self._hvd_reduction, is_loss_scaled=True)
        return grads, keras3.reduced_by_tape(self._hvd_reduction, grads)

    def _clip_gradients(self, grads: Any) -> Any:
        """They are not reduced yet: see _update()."""
        return grads

    def _apply_weight_decay(self, variables: Any) -> None:
        """See _update()."""

    def _backend_update_step(self: Any, grads: Any, variables: Any, learning_rate: Any) -> None:
        kinds.check_step(self._hvd_base, self, self._hvd_reduction, is_loss_scaled=False)
        shares, layout = self._hvd_shares, self._hvd_shares.layout
        gradients = {
            self._get_variable_index(variable): backends.in_shape_of(variable, gradient)
            for variable, gradient in zip(variables, grads, strict=True)
        }
        if len(gradients) < len(grads):
            raise kinds.refusal(self._hvd_base, "a variable has two gradients in one step")

        def check_dealing() -> None:
            dealing = layout.member, layout.members
            if shares.layout is not layout or dealing != membership(self._hvd_reduction):
                raise RuntimeError(
                    "this step of a sharded optimizer was made for other ranks. Keep the optimizer "
                    "in a KerasState, and make a tf.function that steps it anew after each reset"
                )

        shares.begin_step()
        with backends.checked(check_dealing):
            backends.in_last_pass(self, lambda: self._update(gradients, learning_rate))

    def _update(self: Any, gradients: Tensors, learning_rate: Any) -> None:
        shares: Shares = self._hvd_shares
        layout, variables = shares.layout, self._trainable_variables
        shared = {place: it for place, it in gradients.items() if place in shares.variables}
        local = {place: it for place, it in gradients.items() if place not in shared}
        if self._hvd_given_reduced or layout.members == 1:
            own, done = layout.own(shared), [*shared.values()]
        else:
            own, done = self._scatter(layout, shared)
            if self._hvd_reduction.scale_local_gradients:
                local = {place: it / layout.members for place, it in local.items()}
        with backends.after(self._watched([*shared], done) if layout.members > 1 else []):
            own = self._clip_shares(layout, own, [*shared]) | self._clip_whole(local)
            stand_ins = {it: shares.stand_ins[it] for it in own if it in shares.stand_ins}
            values = layout.own({it: backends.detached(variables[it]) for it in stand_ins})
            with backends.holding([*stand_ins.values()], [*values.values()]):
                targets = self._update_own(own, stand_ins, learning_rate)
                updated = {it: backends.detached(targets[it]) for it in shared if it in own}
            if layout.members > 1:
                updated = layout.gather(updated, [*shared], self._hvd_reduction.process_set)
        for place, value in updated.items():
            variables[place].assign(ops.reshape(value, backends.shape_of(variables[place])))

    def _scatter(self: Any, layout: Layout, gradients: Tensors) -> tuple[Tensors, list[Any]]:
        """Returns the shares, and the results of the collectives, which may be more."""
        reduction, done = self._hvd_reduction, []
        variables = [self._trainable_variables[place] for place in gradients]
        keys = dict(zip(gradients, self._gradient_keys(variables), strict=True))

        def reducescatter(tensors: list[Any], **arguments: Any) -> list[Any]:
            results = list(backends.reducescatter(tensors, **arguments))
            done.extend(results)
            return results

        def reduce(tensors: list[Any], contents: list[list[int]]) -> list[Any]:
            # With one variable in each tensor, the `groups` that name variables can be found.
            sources = variables if isinstance(layout, Slices) else tensors
            held = [[keys[place] for place in places] for places in contents]
            return list(reduction.reduce(tensors, sources, reducescatter, ops.zeros, keys=held))

        return layout.scatter(gradients, reduce), done

    def _watched(self: Any, places: Sequence[int], reduced: list[Any]) -> list[Any]:
        """Runs a step of the guard. Returns tensors that are there only once it has run.

        Ranks with different rates or iterations still gather the same weights, so it compares those
        two as well. All ranks list as many variables, even if only some have a schedule.
        """
        if not places:
            return reduced
        variables = [self._trainable_variables[place] for place in places]
        rate, keys = self._learning_rate, self._gradient_keys(variables)
        settings = [self._iterations, rate if hasattr(rate, "assign") else self._iterations]
        watched = [*map(backends.for_guard, settings), *variables]
        return list(self._hvd_reduction.watched(watched, reduced, keras3.watch_variables(), keys))

    def _update_own(self: Any, gradients: Tensors, stand_ins: Tensors, rate: Any) -> Tensors:
        """Returns the variables that it has updated."""
        plain: Any = super()
        variables = {place: self._trainable_variables[place] for place in gradients}
        vars(self)["_hvd_originals"] = {
            plain._var_key(stand_in): plain._var_key(variables[place])
            for place, stand_in in stand_ins.items()
        }
        targets = variables | stand_ins
        try:
            # PyTorch's optimizers take no empty lists.
            if decayed := [targets[it] for it in targets if self._use_weight_decay(variables[it])]:
                plain._apply_weight_decay(decayed)
            if targets:
                plain._backend_update_step([*gradients.values()], [*targets.values()], rate)
        finally:
            del vars(self)["_hvd_originals"]
        return targets

    def _clip_whole(self, gradients: Tensors) -> Tensors:
        clip = super()._clip_gradients  # type: ignore[misc]
        return dict(zip(gradients, clip([*gradients.values()]), strict=True)) if gradients else {}

    def _clip_shares(self: Any, layout: Layout, own: Tensors, places: Sequence[int]) -> Tensors:
        each, overall = (it and it > 0 for it in (self.clipnorm, self.global_clipnorm))
        if (
            layout.members == 1
            or not places
            or not (isinstance(layout, Slices) if each else overall)
        ):
            return dict(self._clip_whole(own))
        dtypes = [backends.dtype_of(self._trainable_variables[place]) for place in places]
        dtype = "float64" if "float64" in dtypes else "float32"
        squares = ops.stack(
            [
                ops.sum(ops.square(ops.cast(own[it], dtype))) if it in own else ops.zeros((), dtype)
                for it in places
            ]
        )
        # No allreduce, which the agent's compression would round.
        (every,) = backends.allgather(
            [(squares if each else ops.sum(squares, keepdims=True))[None]],
            name="norms",
            process_set=self._hvd_reduction.process_set,
        )
        norms, limit = ops.sqrt(ops.sum(every, 0)), self.clipnorm if each else self.global_clipnorm
        factors = limit / ops.maximum(norms, limit)
        if not each:  # As in Keras, an infinite norm makes all gradients NaN.
            factors = ops.broadcast_to(factors + (norms - norms), (len(places),))
        return {
            place: own[place] * ops.cast(factors[number], own[place].dtype)
            for number, place in enumerate(places)
            if place in own
        }


def _get_jax_state(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """fit() and train_on_batch() take the values for their compiled step, which can't see them."""
    if kwargs.get("optimizer_variables"):
        for it in list(vars(model).values()):
            if isinstance(it, keras.optimizers.Optimizer) and (shares := shares_of(it)):
                shares.begin_step()
    return original(model, *args, **kwargs)


if hasattr(keras.Model, "_get_jax_state"):
    keras3.wrap(keras.Model, "_get_jax_state")(_get_jax_state)


# The gradients are reduced only within a step, so the ranks must agree on whether to take it.
@keras3.wrap(keras.optimizers.LossScaleOptimizer, "check_finite")
def _check_finite(original: Any, self: Any, grads: Any) -> Any:
    is_finite = original(self, grads)
    if not is_sharded(self) or not (reduction := self.inner_optimizer._hvd_reduction).needed:
        return is_finite
    own = ops.cast(is_finite, "float32")
    return (
        adapter(keras).allreduce(own, name="finite", op=Min, process_set=reduction.process_set) > 0
    )
