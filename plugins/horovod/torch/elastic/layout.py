"""Gives a module the submodules, parameters and buffers that a state_dict needs to load into it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import Parameter, is_lazy

from horovod.torch.pickling import dense_strides


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    is_parameter: bool
    requires_grad: bool
    first_key: str  # Differs from the tensor's own key if it is tied to an earlier tensor.


class Submodule(NamedTuple):
    kind: str
    children: list[str]


class Layout(NamedTuple):
    """A module's structure. Keys are those of its state_dict, and the module's own path is ""."""

    submodules: dict[str, Submodule]
    tensors: dict[str, TensorLayout]  # The parameters and buffers that the state_dict shows as is.
    unset: set[str]  # Those that are None.
    lazy: set[str]  # Those of lazy modules that have not run yet.
    parameters: set[str]  # The keys of parameters, whether lazy or not.

    def paths_with_state(self) -> set[str]:
        return {key.rpartition(".")[0] for key in (*self.tensors, *self.lazy)}

    def surplus_parameters(self, wanted: "Layout") -> set[str]:
        return self.parameters - {*wanted.tensors, *wanted.lazy, *wanted.unset}

    def needs_other_submodules(self, wanted: "Layout") -> bool:
        """Submodules without state may differ between ranks, so they alone are no reason."""
        mine, theirs = self.submodules.keys(), wanted.submodules.keys()
        missing, extra = wanted.paths_with_state() - mine, self.paths_with_state() - theirs
        return bool(missing or extra or self.surplus_parameters(wanted))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _slots(module: Module) -> Iterator[tuple[str, Tensor | None]]:
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if name not in owner._non_persistent_buffers_set:
                yield join(path, name), tensor


def _is_view_of(entry: Any, tensor: Tensor) -> bool:
    if not isinstance(entry, Tensor) or {entry.layout, tensor.layout} != {torch.strided}:
        return False
    return (entry.data_ptr(), entry.shape) == (tensor.data_ptr(), tensor.shape)


def describe(module: Module, state: Mapping[str, Any]) -> Layout:
    """`state` is the module's state_dict, whose hooks may have renamed or left out tensors."""
    layout = Layout({}, {}, set(), set(), set())
    for path, owner in module.named_modules(remove_duplicate=False):
        kind = getattr(owner, "cls_to_become", None) or type(owner)  # Lazy modules change class.
        layout.submodules[path] = Submodule(kind.__name__, list(owner._modules.keys()))
    first_keys: dict[int, str] = {}
    for key, tensor in _slots(module):
        if tensor is None:
            layout.unset.add(key)
            continue
        is_parameter = isinstance(tensor, Parameter)
        if is_lazy(tensor):
            layout.lazy.add(key)
        elif _is_view_of(state.get(key), tensor):
            layout.tensors[key] = TensorLayout(
                tuple(tensor.shape),
                dense_strides(tensor),
                tensor.dtype,
                tensor.device.type,
                is_parameter,
                tensor.requires_grad,
                first_keys.setdefault(id(tensor), key),
            )
        else:
            continue
        if is_parameter:
            layout.parameters.add(key)
    return layout


def unfit_submodules(mine: Layout, wanted: Layout) -> list[str]:
    """The outermost paths at which this rank needs a whole submodule from elsewhere."""
    if not mine.needs_other_submodules(wanted):
        return []
    # A parameter that has gone is the sign of a change that hooks carry out, as in pruning.
    changed = {key.rpartition(".")[0] for key in mine.surplus_parameters(wanted)}

    def search(path: str) -> Iterator[str]:
        own, submodule = mine.submodules.get(path), wanted.submodules[path]
        if own is None or own.kind != submodule.kind or path in changed:
            yield path
            return
        for child in (join(path, name) for name in submodule.children):
            if child in wanted.submodules:
                yield from search(child)

    return list(search(""))


def arrange_submodules(module: Module, wanted: Layout, given: Mapping[str, Module]) -> None:
    """Puts in the `given` submodules, drops the unwanted ones, and restores the order."""
    for path, submodule in wanted.submodules.items():  # Parents come before their children.
        children = module.get_submodule(path)._modules
        paths = {name: join(path, name) for name in submodule.children}
        arranged = {
            name: given.get(child, children.get(name)) if child in wanted.submodules else None
            for name, child in paths.items()
        }
        children.clear()
        children.update(arranged)
        for name in arranged:
            vars(module.get_submodule(path)).pop(name, None)  # A placeholder, such as None.


def _put(module: Module, key: str, tensor: Tensor) -> None:
    path, _, name = key.rpartition(".")
    owner = module.get_submodule(path)
    vars(owner).pop(name, None)  # A placeholder, such as None.
    if isinstance(tensor, Parameter):
        setattr(owner, name, tensor)
    else:
        owner._parameters.pop(name, None)
        owner.register_buffer(name, tensor)


def _blank(layout: TensorLayout, module: Module, old: Tensor | None) -> Tensor:
    nearby = (t.device for _, t in _slots(module) if t is not None)
    same_type = (device for device in nearby if device.type == layout.device_type)
    device = next(same_type, layout.device_type) if old is None else old.device
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)


def fit_tensors(module: Module, mine: Layout, wanted: Layout, exact: bool) -> None:
    """Makes, drops and reshapes tensors. With `exact`, also sets dtypes and requires_grad.

    A parameter that exists keeps its identity, since optimizers refer to it.
    """
    for key in mine.tensors.keys() - wanted.tensors.keys() - wanted.lazy:
        path, _, name = key.rpartition(".")
        if key in wanted.unset:
            setattr(module.get_submodule(path), name, None)
        elif path in wanted.submodules:
            delattr(module.get_submodule(path), name)
    present = dict(_slots(module))
    for key, layout in wanted.tensors.items():
        tensor: Any = present.get(key)
        if layout.first_key != key and (layout.is_parameter or tensor is None):
            tensor = present[layout.first_key]
        elif tensor is None:
            tensor = _blank(layout, module, None)
            tensor = Parameter(tensor, layout.requires_grad) if layout.is_parameter else tensor
        elif is_lazy(tensor):
            tensor.materialize(layout.shape, dtype=layout.dtype)
        elif tensor.shape != layout.shape or (exact and tensor.dtype != layout.dtype):
            tensor.grad, tensor.data = None, _blank(layout, module, tensor)
        if tensor is not present.get(key):
            _put(module, key, tensor)
            present[key] = tensor
        if exact and layout.is_parameter and tensor.requires_grad != layout.requires_grad:
            tensor.requires_grad_(layout.requires_grad)
