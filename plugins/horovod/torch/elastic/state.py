"""The state of a PyTorch job: models, optimizers, samplers and plain values."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from horovod.common.basics import rank
from horovod.common.durable.writing import Contents
from horovod.common.elastic import ObjectState
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.runtime import runtime
from horovod.common.shares.vault import Vault
from horovod.common.state import overwrites_commit
from horovod.torch.elastic import storing
from horovod.torch.elastic.handlers import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateDictHandler,
    StateHandler,
)
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.pickling import broadcast_value

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateDictHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]

_registry: list[tuple[type, type[StateHandler]]] = [
    (Module, ModelStateHandler),
    (Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    return list(_registry)


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    _registry[:] = list(registry)


def _handler_type(value: Any) -> type[StateHandler] | None:
    for value_type, handler in _registry:
        if isinstance(value, value_type):
            return handler
    # A copy of a scheduler or a GradScaler would be cut off from the optimizer and the program.
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return StateDictHandler
    return None


def _stage(value: Any) -> int:
    """Optimizers refer to modules' parameters, and schedulers to optimizers, so they come later."""
    return 0 if isinstance(value, Module) else 1 if isinstance(value, Optimizer) else 2


def _trained(handler: ModelStateHandler) -> dict[str, Tensor]:
    """Not the buffers: a step that a loss scaler skips may leave a NaN in a rank's statistics."""
    return {name: it.detach() for name, it in handler._module.named_parameters() if not is_lazy(it)}


class _Entry(NamedTuple):
    """Describes to the other ranks one of rank 0's attributes that is not a plain value."""

    stage: int
    classes: list[str]  # The names of the value's class and its bases.
    has_handler: bool
    is_distributed_optimizer: bool

    @staticmethod
    def of(value: Any, has_handler: bool) -> "_Entry":
        classes = [each.__name__ for each in type(value).__mro__]
        wrapped = type(value).__module__ == "horovod.torch.optimizer"
        return _Entry(_stage(value), classes, has_handler, wrapped)

    def loads_into(self, value: Any) -> bool:
        if self.stage == 0:
            return isinstance(value, Module)
        own = _Entry.of(value, True).classes
        return own[0] in self.classes or self.classes[0] in own


class TorchState(ObjectState):
    """Values with a handler are restored in place. All others are replaced by their copies."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        self._handlers: dict[str, StateHandler] = {
            name: make(value) for name, value in values.items() if (make := _handler_type(value))
        }
        # What restore() must put back for each name that has gained or lost its handler: the
        # handler that it had at the last commit, or else its saved value.
        self._displaced: dict[str, tuple[StateHandler | None, Any]] = {}
        self._origin: storing.Origin | None = None
        self._was_committed = False  # Until then, assignments only complete the state.
        plain = {name: value for name, value in values.items() if name not in self._handlers}
        super().__init__(broadcast_object, rank, **plain)
        vars(self).update(values)
        self._save_groups(self._handlers.values())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()) or name in vars(self).get("_saved_state", ()):
            if name in self._handlers or _handler_type(value):
                self._track(name, value)
            if name in ("model", "optimizer"):  # As in Horovod, assigning these saves them.
                self._displaced.clear()  # They may hold a module that has just come.
        super().__setattr__(name, value)

    @overwrites_commit
    def _track(self, name: str, value: Any) -> None:
        """Gives `name` the handler that suits its new value, or makes it a plain value."""
        handler = self._handlers.get(name)
        if handler and value is not None and _stage(value) == _stage(handler.value):
            handler.set_value(value)
        elif make := _handler_type(value):
            self._displace(name)
            self._handlers[name] = make(value)
        elif handler:
            self._displace(name)
            self._save_value(name, value)
        if name in self._handlers:
            self._save_groups([self._handlers[name]])

    def _displace(self, name: str) -> None:
        if name in self._handlers or name in self._saved_state:
            committed = self._handlers.pop(name, None), self._saved_state.pop(name, None)
            if self._was_committed:
                self._displaced.setdefault(name, committed)

    def _put_back_displaced(self) -> None:
        while self._displaced:
            name, (handler, value) = self._displaced.popitem()
            if handler:
                self._saved_state.pop(name, None)
                self._handlers[name], vars(self)[name] = handler, handler.value
            else:
                self._handlers.pop(name, None)
                self._saved_state[name] = value

    def _modules(self, names: Iterable[str]) -> dict[str, Module]:
        values = {name: self._handlers[name].value for name in names}
        return {name: value for name, value in values.items() if isinstance(value, Module)}

    def _parameters(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {
            key: parameter
            for name, module in self._modules(sorted(names)).items()
            for key, parameter in module.named_parameters(name, remove_duplicate=False)
        }

    def _save_groups(self, handlers: Iterable[StateHandler]) -> None:
        for handler in handlers:
            if isinstance(handler, OptimizerStateHandler):
                handler.save_groups(self._parameters(self._handlers))

    def _save_handlers(self) -> None:
        self._save_groups(self._handlers.values())
        for handler in self._handlers.values():
            handler.save()
        self._displaced.clear()
        self._was_committed = True

    @overwrites_commit
    def save(self) -> None:
        self._save_handlers()
        super().save()

    def restore(self) -> None:
        self._put_back_displaced()
        for handler in sorted(self._handlers.values(), key=lambda each: _stage(each.value)):
            if isinstance(handler, OptimizerStateHandler):
                handler.restore_groups(self._parameters(self._handlers))
            handler.restore()
        super().restore()

    @overwrites_commit
    def sync(self) -> None:
        entries: dict[str, _Entry] = broadcast_object(self._entries(), name="elastic.attributes")
        lacking = [name for name, entry in entries.items() if self._lacks(name, entry)]
        needed = set().union(*allgather_object(lacking, "elastic.lacking"))
        if refused := sorted(name for name in needed if entries[name].is_distributed_optimizer):
            raise ValueError(
                f"a DistributedOptimizer can't be sent, and some rank lacks state.{refused[0]} or "
                f"has no {entries[refused[0]].classes[0]} there: make it before the training starts"
            )
        synced: list[str] = []
        for name in sorted(entries, key=lambda name: (entries[name].stage, name in needed, name)):
            if name in needed:
                handler = self._handlers.get(name)
                value = handler.value if handler else vars(self).get(name)
                value = broadcast_value(value, 0, "elastic.attribute", self._known(synced))
                if name in lacking:
                    self._adopt(name, value, entries[name])
            if entries[name].has_handler:
                self._sync_handler(self._handlers[name], synced)
                synced.append(name)
        runtime.session.check()
        for name in self._handlers.keys() - set(synced):  # Rank 0 has a plain value there, or none.
            setattr(self, name, None)
        self._stage_shares(is_commit=False)
        super().sync()
        # Nothing can fail from here on, so the saved state is always that of a single commit.
        self._save_handlers()

    def _vaults(self) -> list[Vault]:
        handlers = [handler for _, handler in sorted(self._handlers.items())]
        return [it.vault for it in handlers if isinstance(it, OptimizerStateHandler) and it.vault]

    def _arrays_now_and_saved(self) -> tuple[Any, Any]:
        models = {k: v for k, v in self._handlers.items() if isinstance(v, ModelStateHandler)}
        return (
            {name: _trained(handler) for name, handler in models.items()},
            {name: handler._saved for name, handler in models.items()},
        )

    def _committed_handlers(self) -> dict[str, StateHandler]:
        """In the order in which they may refer to each other."""
        handlers = self._handlers | {name: it for name, (it, _) in self._displaced.items()}
        return dict(
            sorted(
                ((k, v) for k, v in handlers.items() if v),
                key=lambda it: (_stage(it[1].value), it[0]),
            )
        )

    def _contents(self) -> Contents:
        plain = super()._contents()
        for name, (handler, value) in self._displaced.items():
            plain.checkpoint.pop(name, None)
            plain.checkpoint.update({} if handler else {name: value})
        handlers = self._committed_handlers()
        self._origin = self._origin or storing.Origin.of(handlers)
        return plain.joined(storing.contents(handlers, self._origin, self._known))

    def _resume(self, checkpoint: dict[str, Any], extras: dict[str, Any]) -> None:
        resumed: list[str] = []
        for name, stored in extras["handlers"].items():
            if "value" in stored:
                vars(self)[name] = storing.make_value(name, stored["value"], self._known(resumed))
                self._track(name, vars(self)[name])
            storing.resume(
                self._handlers[name], checkpoint.pop(name), stored, self._parameters(resumed)
            )
            resumed.append(name)
        for name in self._handlers.keys() - set(resumed):
            setattr(self, name, None)
        self._displaced.clear()
        super()._resume(checkpoint, extras)

    def _added_attributes(self) -> dict[str, Any]:
        return {k: v for k, v in super()._added_attributes().items() if k not in self._handlers}

    def _entries(self) -> dict[str, _Entry]:
        entries = {name: _Entry.of(each.value, True) for name, each in self._handlers.items()}
        for name, value in self._added_attributes().items():
            if isinstance(value, Module | Optimizer | LRScheduler | ElasticSampler):
                entries[name] = _Entry.of(value, False)
        return entries

    def _lacks(self, name: str, entry: _Entry) -> bool:
        if not entry.has_handler:
            return name in self._handlers or name in self._saved_state or not hasattr(self, name)
        return name not in self._handlers or not entry.loads_into(self._handlers[name].value)

    def _known(self, synced: list[str]) -> dict[Hashable, object]:
        """The objects that every rank has, to which a value that is sent may refer."""
        synced = [name for name in synced if name in self._handlers]
        known: dict[Hashable, object] = {name: self._handlers[name].value for name in synced}
        for name, module in self._modules(synced).items():
            known.update(module.named_modules(prefix=name))
        known.update(self._parameters(synced).items())
        return known

    def _adopt(self, name: str, value: Any, entry: _Entry) -> None:
        self._displace(name)
        vars(self)[name] = value
        if entry.has_handler:
            self._track(name, value)

    def _sync_handler(self, handler: StateHandler, synced: list[str]) -> None:
        if isinstance(handler, OptimizerStateHandler):
            handler.sync_groups(self._parameters(synced))
        handler.sync()

    def reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value.reset()
