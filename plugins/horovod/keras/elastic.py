"""Elastic training with Keras."""

from typing import Any

from horovod._keras.state import KerasState
from horovod.common.elastic_variables import run
from horovod.keras.callbacks import Callback

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class CommitStateCallback(Callback):
    """Commits after so many batches, and after each epoch.

    The commit waits for the start of the next batch. By then all other callbacks have updated the
    state, whatever their order in the list.
    """

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state = state
        self.batches_per_commit = batches_per_commit

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches_left = self.batches_per_commit
        if isinstance(self.state, KerasState):
            self.state.finish_sync()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches_left -= 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._batches_left = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._batches_left <= 0:
            self._batches_left = self.batches_per_commit
            self.state.commit()

    def on_train_end(self, logs: Any = None) -> None:
        # commit() would restart the finished training if hosts have changed.
        if isinstance(self.state, KerasState):
            self.state.save_together()
        else:
            self.state.save()


class _TrueOnce:
    """As model.stop_training, ends only the epoch: the batch loop reads True, then fit() False."""

    _asked = False

    def __bool__(self) -> bool:
        first, self._asked = not self._asked, True
        return first


class UpdateBatchStateCallback(Callback):
    """Keeps the epoch's finished batches in `state.batch`, and shortens a resumed epoch by them."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._resumed_at = self.state.batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = self._resumed_at + batch + 1
        steps = self.params.get("steps")
        if self._resumed_at and steps and self.state.batch >= steps:
            self.model.stop_training = self.model.stop_training or _TrueOnce()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(Callback):
    """Keeps the number of finished epochs in `state.epoch`, across resets."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1
