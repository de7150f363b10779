"""Callbacks for fit(). Each works with Keras 3 and Keras 2."""

from collections.abc import Callable
from typing import Any

import keras

from horovod._keras.logs import average_logs
from horovod._keras.optimizers import agree_on_passes, agree_on_sharding, is_sharded, shares_of
from horovod._keras.slots import build, optimizer_variables, trained_places
from horovod._keras.versions import (
    default_keras,
    inner_of,
    local_accumulators,
    read_variables,
    scale_variables,
    without_tables,
    write_variables,
)
from horovod.common import basics
from horovod.common.arrays import broadcast_arrays
from horovod.common.matching import keyed_variables
from horovod.common.runtime import runtime

__all__ = [
    "BestModelCheckpoint",  # noqa: F822
    "BroadcastGlobalVariablesCallback",
    "GatherStateCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class Callback(keras.callbacks.Callback):
    """Keras 3's class, with the methods that Keras 2 asks for."""

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


class BroadcastGlobalVariablesCallback(Callback):
    """Sends the root's weights and optimizer state after the first batch, when all exist.

    With a sharded optimizer it does so before that batch, which would mix the ranks' weights.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local = list(local_variables or [])
        self._generation_of_broadcast: int | None = None

    def register_local_var(self, var: Any) -> None:
        self._local.append(var)

    def on_train_begin(self, logs: Any = None) -> None:
        if self._generation_of_broadcast not in (None, runtime.topology.generation):
            self.broadcast_done = False  # An elastic newcomer's callback has yet to broadcast.
        if not self.broadcast_done:
            agree_on_sharding(self.model.optimizer)
            if not is_sharded(self.model.optimizer):
                agree_on_passes(self.model.optimizer, self.root_rank)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Not in on_train_begin(), in which another callback may yet load a checkpoint."""
        optimizer = self.model.optimizer
        if self.broadcast_done or not is_sharded(optimizer):
            return
        if not self.model.built:
            raise ValueError(
                "with sharded=True the broadcast comes before the first batch, so the model must "
                "be built: call model.build(input_shape)"
            )
        build(optimizer, self.model.trainable_variables)
        shares = shares_of(optimizer)
        assert shares
        if set(map(id, self._local)) & set(map(id, shares.variables.values())):
            raise ValueError(
                "with sharded=True, the callback's local weights must be local to the optimizer "
                "too, whose step would otherwise make them equal on all ranks"
            )
        holding = shares.fetch_present(self.root_rank)
        agree_on_passes(optimizer, self.root_rank)
        self._broadcast(leaving_out=[slot.variable for slot in shares.slots.values()])
        shares.take(holding)
        shares.forget_whole()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:
            self._broadcast(leaving_out=[])

    def _broadcast(self, leaving_out: list[Any]) -> None:
        optimizer = self.model.optimizer
        local = set(map(id, [*self._local, *local_accumulators(optimizer), *leaving_out]))
        weights = [x for x in without_tables(self.model.weights) if id(x) not in local]
        by_key = keyed_variables(weights) | optimizer_variables(optimizer, weights)
        keys = sorted(key for key, variable in by_key.items() if id(variable) not in local)
        variables = [by_key[key] for key in keys]
        contents = keys, trained_places(optimizer, weights)
        values = broadcast_arrays(variables, contents, self.root_rank, read=read_variables)
        write_variables(variables, values)
        self.broadcast_done = True
        self._generation_of_broadcast = runtime.topology.generation


class GatherStateCallback(Callback):
    """Gathers a sharded optimizer's state after each epoch, for the callbacks that save it.

    List it on all ranks, and before those callbacks.
    """

    _gathered: Any = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if shares := shares_of(self.model.optimizer):
            shares.gather()
            self._gathered = shares

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._gathered:  # Its memory would otherwise be kept, as a compiled step can't free it.
            self._gathered.forget_whole()
            self._gathered = None


class MetricAverageCallback(Callback):
    """Replaces each number in an epoch's logs by its average over the ranks that logged it.

    List it before the callbacks that read the logs.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        average_logs({} if logs is None else logs, self.model)


class LearningRateScheduleCallback(Callback):
    """Sets the rate to initial_lr * multiplier(epoch), from start_epoch up to end_epoch.

    A number m as the multiplier means m ** (epoch - start_epoch). Without `staircase`, the rate
    changes with every batch, and the epoch is a fraction.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required")
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier if callable(multiplier) else lambda e: multiplier ** (e - start_epoch)
        )
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0

    @property
    def _optimizer(self) -> Any:
        return inner_of(self.model.optimizer)

    def on_train_begin(self, logs: Any = None) -> None:
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self._steps:
            raise ValueError(f"pass steps_per_epoch to {type(self).__name__} or to fit()")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self._steps))
        elif batch == 0:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        rate = self._optimizer.learning_rate
        return float(read_variables([rate])[0] if hasattr(rate, "assign") else rate)

    def _set_rate(self, rate: float) -> None:
        old, optimizer = self._rate(), self._optimizer
        optimizer.learning_rate = rate
        if self.momentum_correction and old and getattr(optimizer, "momentum", None) is not None:
            # Horovod scales the momentum for one batch, but a compiled step has the momentum built
            # in. Scaling the velocities has the same effect.
            scale_variables(_velocities(optimizer), rate / old)


def _velocities(optimizer: Any) -> list[Any]:
    if hasattr(optimizer, "_slots"):  # Keras 2's legacy optimizers.
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    found = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", [])
    return [x for x in found if x is not None] if optimizer.momentum else []


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate evenly from initial_lr / size() to initial_lr, the already scaled rate."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = min((epoch + 1 / self._steps) / warmup_epochs, 1)
            return float(progress * (basics.size() - 1) + 1) / basics.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and basics.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")


class _BestOnly:
    """Saves only the best model. Set `filepath` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: Any = "epoch",
    ) -> None:
        placeholder = "best.weights.h5" if save_weights_only else "best.keras"
        checkpoint: Any = super()
        checkpoint.__init__(placeholder, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise ValueError("set the filepath of BestModelCheckpoint before training")
        super().on_train_begin(logs)  # type: ignore[misc]


def __getattr__(name: str) -> Any:
    # Made on first use: only by then is it known whether the program uses Keras 2 or 3.
    if name != "BestModelCheckpoint":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    bases = _BestOnly, default_keras().callbacks.ModelCheckpoint
    return globals().setdefault(name, type(name, bases, {}))
