"""What a state folder holds of each value that has a handler, and how that value is resumed."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from horovod.common.array_kinds import named_arrays
from horovod.common.durable import packing
from horovod.common.durable.writing import Contents
from horovod.common.exceptions import HorovodStateError
from horovod.common.state import has_own_restore
from horovod.torch.elastic import layout
from horovod.torch.elastic.handlers import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateDictHandler,
    StateHandler,
)
from horovod.torch.pickling import Known, dense_strides
from horovod.torch.tensors import name_of
from horovod.torch.wrapper import Wrapper


def _is_ours(handler: StateHandler, kind: type = StateDictHandler) -> bool:
    return isinstance(handler, kind) and not has_own_restore(handler)


class Origin(NamedTuple):
    """What the program has when its training begins, and so will have again in the next run."""

    classes: dict[str, str]
    layouts: dict[str, layout.Layout]

    @staticmethod
    def of(handlers: Mapping[str, Any]) -> "Origin":
        return Origin(
            {name: type(it.value).__name__ for name, it in handlers.items()},
            {name: it._layout for name, it in handlers.items() if _is_ours(it, ModelStateHandler)},
        )


def _pickle_form(value: Any, owner: Any, known: Known) -> bytes:
    """Leaves out the `known` objects, and the numbers that the owner's state_dict has anyway."""
    keys = {id(item): key for key, item in known.items()}
    state = owner.state_dict() if hasattr(owner, "state_dict") else {}
    stored = {it.data_ptr() for _, it in named_arrays(state) if isinstance(it, Tensor)}
    numbers: dict[int, int] = {}

    def refer(item: Any) -> Hashable:
        if id(item) in keys:
            return "known", keys[id(item)]
        is_dense = type(item) in (Tensor, Parameter) and item.layout is torch.strided
        if not is_dense or item.data_ptr() not in stored:
            return None
        form = tuple(item.shape), dense_strides(item), name_of(item.dtype), item.device.type
        number = numbers.setdefault(id(item), len(numbers))
        return "blank", number, *form, isinstance(item, Parameter), item.requires_grad

    return packing.dumps(value, refer)


def _unpickle_form(data: bytes, known: Known) -> Any:
    @functools.cache
    def resolve(reference: Any) -> Any:
        if reference[0] == "known":
            return known[reference[1]]
        shape, strides, dtype, device, is_parameter, requires_grad = reference[2:]
        device = device if torch.cuda.is_available() else "cpu"
        blank = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
        return Parameter(blank, requires_grad) if is_parameter else blank

    return packing.Unpickler(data, resolve).load()


def make_value(name: str, data: bytes | None, known: Known) -> Any:
    if data is None:
        raise HorovodStateError(
            f"state.{name} was a DistributedOptimizer, which can't be made anew: make it before "
            "the training starts"
        )
    return _unpickle_form(data, known)


def _plain_layout(it: layout.Layout) -> dict[str, Any]:
    return {
        "submodules": {path: tuple(each) for path, each in it.submodules.items()},
        "tensors": {k: tuple(v._replace(dtype=name_of(v.dtype))) for k, v in it.tensors.items()},
        "sets": (it.unset, it.lazy, it.parameters),
    }


def _layout_from(plain: Mapping[str, Any]) -> layout.Layout:
    tensors = {key: layout.TensorLayout(*each) for key, each in plain["tensors"].items()}
    return layout.Layout(
        {path: layout.Submodule(*each) for path, each in plain["submodules"].items()},
        {key: it._replace(dtype=getattr(torch, it.dtype)) for key, it in tensors.items()},
        *plain["sets"],
    )


def _extras(name: str, handler: Any, origin: Origin, known: Callable[[], Known]) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    value = handler.value
    is_module = _is_ours(handler, ModelStateHandler) and name in origin.layouts
    if not is_module and origin.classes.get(name) != type(value).__name__:
        extras["value"] = (
            None if isinstance(value, Wrapper) else _pickle_form(value, value, known())
        )
    elif is_module and handler._layout.submodules != origin.layouts[name].submodules:
        paths = layout.unfit_submodules(origin.layouts[name], handler._layout)
        if "" in paths:
            extras["value"] = _pickle_form(value, value, known())
        elif paths:
            added = {path: handler._submodules[path] for path in paths}
            extras["submodules"] = _pickle_form(added, value, {"": value})
    if _is_ours(handler, ModelStateHandler):
        extras["layout"] = handler._layout
    elif _is_ours(handler, OptimizerStateHandler):
        extras["groups"] = [[name for name, _ in group] for group in handler._groups]
    elif _is_ours(handler, SamplerStateHandler):
        extras["order"] = {k: v for k, v in vars(value).items() if k in ("seed", "shuffle")}
    return extras


def _kind(handler: StateHandler) -> str:
    is_module = isinstance(handler, ModelStateHandler)
    return "a module" if is_module else f"of class {type(handler.value).__name__}"


def contents(
    handlers: Mapping[str, Any], origin: Origin, known: Callable[[list[str]], Known]
) -> Contents:
    """`known` gives the objects within the named values, to which later ones may refer."""
    names = list(handlers)
    extras = {
        name: _extras(name, handlers[name], origin, functools.partial(known, names[:place]))
        for place, name in enumerate(names)
    }

    def plain_extras() -> dict[str, Any]:
        return {
            "handlers": {
                name: it | {"layout": _plain_layout(it["layout"])} if "layout" in it else it
                for name, it in extras.items()
            }
        }

    later = {
        name: make
        for name, it in handlers.items()
        if _is_ours(it, OptimizerStateHandler) and (make := it.whole_commit())
    }
    checkpoint = {
        name: it._saved if _is_ours(it) else {k: v for k, v in vars(it).items() if k != "value"}
        for name, it in handlers.items()
        if name not in later
    }
    kinds = {name: _kind(handler) for name, handler in handlers.items()}
    models = tuple(name for name in names if "layout" in extras[name])
    return Contents(checkpoint, plain_extras, kinds, models, tuple(later.items()))


def resume(
    handler: Any, saved: Any, extras: Mapping[str, Any], parameters: Mapping[str, Tensor]
) -> None:
    """`parameters` are those of the modules that have been resumed."""
    if not _is_ours(handler):
        vars(handler).update(saved)
    elif "layout" in extras:
        wanted, module = _layout_from(extras["layout"]), handler._module
        if handler._describe()[1].needs_other_submodules(wanted):
            added = extras.get("submodules") and _unpickle_form(extras["submodules"], {"": module})
            layout.arrange_submodules(module, wanted, added or {})
        layout.fit_tensors(module, handler._describe()[1], wanted, exact=True)
        handler._layout = wanted
        handler._submodules = dict(module.named_modules(remove_duplicate=False))
    elif "groups" in extras:
        handler._take_groups(extras["groups"], parameters)
        handler.save_groups(parameters)
        if handler.vault:
            handler.vault.clear()
    elif "order" in extras:
        vars(handler.value).update(extras["order"])
    if _is_ours(handler):
        handler._saved = saved
    handler.restore()
