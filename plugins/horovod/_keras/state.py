"""The elastic state of a Keras model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from horovod._keras import slots
from horovod._keras.optimizers import agree_on_passes, agree_on_sharding, is_sharded, shares_of
from horovod._keras.versions import inner_of, view_variables, without_tables, write_variables
from horovod.common import basics
from horovod.common.agreement import on_any_rank
from horovod.common.durable.writing import Contents
from horovod.common.elastic_variables import VariableState, adapt_everywhere
from horovod.common.guards.findings import findings
from horovod.common.guards.guard import guards
from horovod.common.matching import keyed_variables
from horovod.common.objects import broadcast_object
from horovod.common.process_sets import global_process_set
from horovod.common.shares.vault import Vault
from horovod.common.state import overwrites_commit

if TYPE_CHECKING:
    from horovod._keras.sharded.commits import CommittedShares


class KerasState(VariableState):
    """Tracks a built model, its optimizer, and the keyword arguments."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("the model must be built first: call model.build(input_shape)")
        self.model = model
        self._given_optimizer = optimizer
        self._awaits_optimizer = False
        # From a state folder, until the program has compiled the model: its blueprint and arrays.
        self._resumed_optimizer: tuple[slots.Blueprint, dict[str, Any]] | None = None
        self._committed = self._commit_shares()
        super().__init__(**kwargs)

    @property
    def optimizer(self) -> Any:
        """The optimizer that was given, or else the model's, which each compile() replaces."""
        if self._given_optimizer is None:
            return getattr(self.model, "optimizer", None)
        return self._given_optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._given_optimizer = optimizer

    def commit(self) -> None:
        self._check_sharding()
        self.finish_sync()
        if self._committed and guards.are_on:
            findings.note_nan()  # The guards see no NaNs in a reducescatter, so each commit looks.
        super().commit()

    @overwrites_commit
    def save(self) -> None:
        super().save()
        for vault in self._vaults():
            vault.save()

    def save_together(self) -> None:
        """A collective. Unlike save(), it makes second copies of a sharded optimizer's shares."""
        self._stage_shares(is_commit=True)
        self.save()
        if self._committed:  # The next commit drops the shares that a slower rank would go back to.
            on_any_rank("keras.saved", True)

    def restore(self) -> None:
        super().restore()
        if self._committed:
            self._committed.restore()

    @overwrites_commit
    def sync(self) -> None:
        super().sync()
        if self._committed:
            self._committed.take_fetched()

    def _commit_shares(self) -> "CommittedShares | None":
        optimizer = self._tracked_optimizer()
        if not is_sharded(optimizer):
            return None
        from horovod._keras.sharded.commits import CommittedShares

        if inner_of(optimizer)._hvd_reduction.process_set is not global_process_set:
            raise ValueError("in a KerasState, a sharded optimizer can't have a process set")
        slots.build(optimizer, self.model.trainable_variables)
        shares = shares_of(optimizer)
        assert shares
        return CommittedShares(
            shares, lambda: slots.optimizer_variables(optimizer, self._weights())
        )

    def _vaults(self) -> list[Vault]:
        return [self._committed.vault] if self._committed else []

    def _check_sharding(self) -> None:
        shares = self._committed.shares if self._committed else None
        if shares_of(self.optimizer) is not shares or is_sharded(self.optimizer) != bool(shares):
            raise ValueError(
                "a KerasState can't change to or from a sharded optimizer: compile the model with "
                "it before making the state, and make a new state for another optimizer"
            )

    def finish_sync(self) -> None:
        """Sends the optimizer's state, if some rank had no optimizer yet during sync()."""
        if self._awaits_optimizer:
            self._send_optimizer()

    @overwrites_commit
    def _send_optimizer(self) -> None:
        self._write(*self._receive())
        self._saved_arrays = self._arrays() | self._saved_arrays

    def _take_resumed_optimizer(self) -> None:
        if self._resumed_optimizer and self.optimizer is not None:
            (blueprint, arrays), self._resumed_optimizer = self._resumed_optimizer, None
            self._awaits_optimizer, saved = False, self._saved_arrays
            weights = self._parts_of(self._arrays())["model"]
            self._adapt(None, blueprint)
            self._load(weights | arrays)
            self._saved_arrays = saved | arrays

    def _parts_of(self, arrays: dict[str, Any]) -> dict[str, dict[str, Any]]:
        weights = keyed_variables(without_tables(self.model.weights))
        return {
            "model": {key: it for key, it in arrays.items() if key in weights},
            "optimizer": {key: it for key, it in arrays.items() if key not in weights},
        }

    def _parts(self) -> dict[str, dict[str, Any]]:
        pending = self._resumed_optimizer
        return self._parts_of(self._saved_arrays) | ({"optimizer": pending[1]} if pending else {})

    def _contents(self) -> Contents:
        blueprint = self._resumed_optimizer[0] if self._resumed_optimizer else self._blueprint()
        trainable = [layer.trainable for layer in self.model._flatten_layers()]
        extras = {"trainable": trainable, "blueprint": blueprint and tuple(blueprint)}
        contents = super()._contents().joined(Contents({}, lambda: extras, {}))
        if self._committed:
            return contents.joined(self._committed.contents(contents.checkpoint["optimizer"]))
        return contents

    def _load(self, arrays: dict[str, Any]) -> None:
        if self._committed:
            self._committed.resume(arrays, super()._load)
        else:
            super()._load(arrays)

    def _resume(self, checkpoint: dict[str, Any], extras: dict[str, Any]) -> None:
        weights, arrays = checkpoint.pop("model"), checkpoint.pop("optimizer")
        blueprint = extras["blueprint"] and slots.Blueprint(*extras["blueprint"])
        if blueprint and self.optimizer is None:
            self._resumed_optimizer, blueprint, arrays = (blueprint, arrays), None, {}
        self._adapt(extras["trainable"], blueprint)
        super()._resume(checkpoint | {"variables": weights | arrays}, extras)

    def _adapt(self, trainable: list[bool] | None, blueprint: slots.Blueprint | None) -> None:
        layers = list(self.model._flatten_layers())
        if (
            trainable
            and len(trainable) == len(layers)
            and trainable != [x.trainable for x in layers]
        ):
            self._set_trainable(layers, trainable)
        # A config may hold arrays.
        if blueprint and repr(blueprint) != repr(self._blueprint()):
            self._rebuild_optimizer(blueprint)

    def _tracked_optimizer(self) -> Any:
        """Includes the LossScaleOptimizer that compile() may have put around the optimizer."""
        if self._awaits_optimizer:
            return None
        compiled = getattr(self.model, "optimizer", None)
        return compiled if inner_of(compiled) is self.optimizer else self.optimizer

    def _weights(self) -> list[Any]:
        if hasattr(self.model, "state_sync"):  # On JAX, fit() holds the values outside the model.
            self.model.state_sync()
        return without_tables(self.model.weights)

    def _variables(self) -> dict[str, Any]:
        self._check_sharding()
        weights, optimizer = self._weights(), self._tracked_optimizer()
        if optimizer is not None:  # Otherwise a commit would lack the slots of the first step.
            slots.build(optimizer, self.model.trainable_variables)
        found = keyed_variables(weights) | slots.optimizer_variables(optimizer, weights)
        in_shares = self._committed.keys if self._committed else {}
        return {key: variable for key, variable in found.items() if key not in in_shares}

    def _read(self, variables: Sequence[Any]) -> Sequence[Any]:
        return view_variables(variables)

    def _write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        write_variables(variables, arrays)

    def _receive(self) -> tuple[list[Any], list[Any]]:
        agree_on_sharding(self.optimizer)
        self._take_resumed_optimizer()
        lacks = self.optimizer is None
        has = not lacks or self._resumed_optimizer
        self._awaits_optimizer = all(on_any_rank("elastic.has_optimizer", lacks, has))
        own = [layer.trainable for layer in self.model._flatten_layers()], self._blueprint()
        roots = broadcast_object(own, name="elastic.model")
        # A rebuild on rank 0 would lose the state that it is about to send.
        adapt_everywhere(lambda: self._adapt(*roots) if basics.rank() else None)
        if self._committed:  # Before agree_on_passes() changes the iterations, and so the stamps.
            self._committed.fetch(lambda: self._stage_shares(is_commit=False))
            self.model.train_function = None  # It has the shares' sizes built in.
        agree_on_passes(self._tracked_optimizer(), root_rank=0)
        return super()._receive()

    def _blueprint(self) -> slots.Blueprint | None:
        self._variables()  # Builds the optimizer.
        optimizer = self._tracked_optimizer()
        return None if optimizer is None else slots.Blueprint.of(optimizer, self._weights())

    def _set_trainable(self, layers: list[Any], flags: list[bool]) -> None:
        # A layer passes its flag on to the layers inside it, which come later in the list.
        for layer, flag in zip(layers, flags, strict=True):
            if layer.trainable != flag:
                layer.trainable = flag
        if hasattr(self.model, "_compiled_trainable_state"):  # fit() consults this copy.
            self.model._compiled_trainable_state.update(zip(layers, flags, strict=True))
        self.model.train_function = None

    def _rebuild_optimizer(self, blueprint: slots.Blueprint) -> None:
        optimizer = self._tracked_optimizer()
        steps_in_fit = getattr(self.model, "train_function", None) is not None
        if not steps_in_fit and slots.is_in_a_traced_function(optimizer):
            raise ValueError(
                "its optimizer has other settings or variables, and can't be rebuilt, because a "
                "tf.function uses it already"
            )
        holds_inner = self._given_optimizer is not None and self._given_optimizer is not optimizer
        slots.rebuild(optimizer, blueprint, self._weights())
        if holds_inner:
            self._given_optimizer = inner_of(optimizer)
        if self._committed and (rebuilt := self._commit_shares()):
            self._committed = self._committed.after_rebuild(rebuilt)
        self.model.train_function = None
