"""The state of a PyTorch job: models, optimizers, samplers and plain values."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from horovod.common.basics import rank
from horovod.common.elastic import ObjectState
from horovod.common.objects import broadcast_object
from horovod.common.runtime import runtime
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.functions import broadcast_optimizer_state, broadcast_parameters


class StateHandler:
    """Saves, restores and synchronizes one value in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """For any value with state_dict() and load_state_dict()."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # What is loaded may be kept and changed, and the commit may be needed again.
        self.value.load_state_dict(copy.deepcopy(self._saved))

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict(), name="elastic.state"))


class ModelStateHandler(StateDictHandler):
    def restore(self) -> None:
        # Loading copies tensors, but hands a module's extra state over as it is.
        extra = {k: v for k, v in self._saved.items() if not isinstance(v, torch.Tensor)}
        self.value.load_state_dict(self._saved)
        self._saved.update(copy.deepcopy(extra))

    def sync(self) -> None:
        state = self.value.state_dict()
        extra = {k: v for k, v in state.items() if not isinstance(v, torch.Tensor)}
        broadcast_parameters({k: v for k, v in state.items() if k not in extra}, root_rank=0)
        if extra:
            state.update(broadcast_object(extra, name="elastic.extra_state"))
            self.value.load_state_dict(state)


class OptimizerStateHandler(StateDictHandler):
    def restore(self) -> None:
        super().restore()
        self.value.zero_grad()  # After a failure the gradients are undefined.

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)


class SamplerStateHandler(StateDictHandler):
    pass


_registry: list[tuple[type, type[StateHandler]]] = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    return list(_registry)


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    _registry[:] = list(registry)


def _make_handler(value: Any) -> StateHandler | None:
    for value_type, handler in _registry:
        if isinstance(value, value_type):
            return handler(value)
    # A copy of a scheduler or a GradScaler would be cut off from the optimizer and the program.
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return StateDictHandler(value)
    return None


class TorchState(ObjectState):
    """Values with a handler are restored in place. All others are replaced by their copies."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: _make_handler(value) for name, value in values.items()}
        self._handlers = {name: handler for name, handler in handlers.items() if handler}
        plain = {name: value for name, value in values.items() if name not in self._handlers}
        super().__init__(broadcast_object, rank, **plain)
        vars(self).update(values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        elif name in vars(self).get("_saved_state", ()) and (handler := _make_handler(value)):
            self._handlers[name] = handler
            del self._saved_state[name]
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for _, handler in sorted(self._handlers.items()):
            handler.sync()
        runtime.session.check()
        super().sync()
        # Nothing can fail from here on, so the saved state is always that of a single commit.
        for handler in self._handlers.values():
            handler.save()

    def reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value.reset()
