"""The callbacks as mix-ins, for libraries that derive from them. Each takes a back end first."""

from typing import Any

from horovod.keras import callbacks


class _TakesBackend:
    def __init__(self, backend: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backend = backend


class BroadcastGlobalVariablesCallbackImpl(
    _TakesBackend, callbacks.BroadcastGlobalVariablesCallback
):
    pass


class MetricAverageCallbackImpl(_TakesBackend, callbacks.MetricAverageCallback):
    pass


class LearningRateScheduleCallbackImpl(_TakesBackend, callbacks.LearningRateScheduleCallback):
    pass


class LearningRateWarmupCallbackImpl(_TakesBackend, callbacks.LearningRateWarmupCallback):
    pass
