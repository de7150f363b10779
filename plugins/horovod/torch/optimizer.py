"""DistributedOptimizer."""

import collections
import contextlib
import re
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod.common.constants import MAX_GROUP_TENSORS, Adasum, Average
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import is_elastic, runtime
from horovod.common.util import num_rank_is_power_2, predivide_factors, resolve_groups, split_list
from horovod.torch.adasum import DeltaCombiner
from horovod.torch.buckets import Settings, Slot, pack, split_by_device
from horovod.torch.compression import Compression
from horovod.torch.reducer import Reducer
from horovod.torch.reductions import allreduce

# GradScaler sets these on the optimizer that it is given, for a fused step to read.
_SET_BY_SCALER = ("grad_scale", "found_inf")


def _marked_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps PyTorch from adding the step hooks, which the wrapped optimizer's step runs."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


class _Wrapper:
    """Comes before the optimizer's class. All of the optimizer's state stays in the original."""

    _local: Any
    _parameter_names: dict[Tensor, str]
    _known: set[Tensor]
    _sizes: list[int]

    def __getattr__(self, name: str) -> Any:
        if name == "_local":
            raise AttributeError(name)
        return getattr(self._local, name)

    def _owner(self, name: str) -> Any:
        local = vars(self).get("_local")  # Lightning fills a blank instance through its __dict__.
        if local is not None and (
            name in _SET_BY_SCALER or (name != "step" and name in vars(local))
        ):
            return local
        return super()

    def __setattr__(self, name: str, value: Any) -> None:
        self._owner(name).__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._owner(name).__delattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is the plain optimizer."""
        return object.__new__, (type(self._local),), self._local.__getstate__()

    def state_dict(self) -> dict[str, Any]:
        return self._local.state_dict()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._local.add_param_group(param_group)
        self._add_slots(self._new_slots())

    def _new_slots(self) -> list[Slot]:
        """Those of the parameters that have come since the last call, in all ranks' order."""
        slots = []
        for group_index, group in enumerate(self._local.param_groups):
            for index, parameter in enumerate(group["params"]):
                trainable = parameter.is_floating_point() or parameter.is_complex()
                default = f"allreduce.noname.{group_index}.{index}"
                name = self._parameter_names.setdefault(parameter, default)
                if trainable and parameter not in self._known:
                    self._known.add(parameter)
                    slots.append(Slot(parameter, name))
        self._sizes = [len(group["params"]) for group in self._local.param_groups]
        return sorted(slots, key=lambda slot: _natural_order(slot.name))

    def _find_new_parameters(self) -> None:
        """They may have been added through the original optimizer, or straight to a group."""
        if self._sizes != [len(group["params"]) for group in self._local.param_groups]:
            self._add_slots(self._new_slots())


class _DistributedOptimizer(_Wrapper):
    def _set_up(self, settings: Settings, passes: int, groups: Any) -> None:
        self._settings = settings
        self._reducer = Reducer(settings, passes)
        self._synchronized = False  # By the user, since the last step.
        self._should_synchronize = True
        self._groups = groups
        size = runtime.topology.size
        self._distributed = settings.process_set.included() and (size > 1 or is_elastic())
        weakref.finalize(self, self._reducer.detach).atexit = False
        self._add_slots(self._new_slots())

    def _add_slots(self, slots: list[Slot]) -> None:
        if self._distributed and slots:
            self._reducer.add(pack(slots) if self._groups is None else _group(slots, self._groups))

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        _check_passes(passes)
        self._reducer.set_passes_per_step(passes)

    def synchronize(self) -> None:
        """Waits until `.grad` holds the reduced gradient, for every parameter."""
        if self._synchronized:
            self._reducer.reduced = False
        self._reduce_once(in_step=False)
        self._synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this, step() relies on an earlier synchronize()."""
        before, self._should_synchronize = self._should_synchronize, False
        try:
            yield
        finally:
            self._should_synchronize = before

    @torch._disable_dynamo
    def _reduce_once(self, in_step: bool = True) -> None:
        self._find_new_parameters()
        if self._distributed and not self._reducer.reduced:
            self._reducer.reduce(in_step)

    def _reducing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def evaluate() -> Any:
            loss = closure()
            self._reduce_once()
            if self._distributed and isinstance(self._local, torch.optim.LBFGS):
                # Its line search must take the same decisions on every rank.
                loss, settings = torch.as_tensor(loss).detach(), self._settings
                return allreduce(
                    loss, name="lbfgs.loss", op=settings.op, process_set=settings.process_set
                )
            return loss

        return evaluate

    @_marked_step
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if self._reducer.complete:
            self._reduce_once()
        elif self._should_synchronize and closure is None:
            if self._synchronized and not self._reducer.collecting:
                warnings.warn(
                    "optimizer.step() after optimizer.synchronize() reduces the gradients again. "
                    "Call it inside `with optimizer.skip_synchronize():`.",
                    stacklevel=2,
                )
                self._reducer.reduced = False
            self._reduce_once()
        self._synchronized = False
        self._reducer.check_unchanged()
        if closure is not None:
            kwargs["closure"] = self._reducing(closure) if self._should_synchronize else closure
        loss = self._local.step(**kwargs)
        self._synchronized = False
        self._reducer.end_step()
        return loss

    @torch._disable_dynamo
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._reducer.collecting:
            raise AssertionError(
                "optimizer.zero_grad() was called after loss.backward() but before "
                "optimizer.step() or optimizer.synchronize(), while gradients are being reduced."
            )
        self._synchronized = False
        self._reducer.stop_watching()
        self._local.zero_grad(*args, **kwargs)
        if self._distributed:
            self._reducer.begin_step()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._synchronized = False
        self._reducer.forget()
        return self._local.load_state_dict(*args, **kwargs)


class _DistributedAdasumOptimizer(_Wrapper):
    def _set_up(self, settings: Settings, passes: int, groups: Any) -> None:
        size = runtime.topology.size
        # On GPUs it may be the hosts that pair up, which only the first step finds out.
        pairs_up = num_rank_is_power_2(size) or self._local.param_groups[0]["params"][0].is_cuda
        if settings.process_set is not global_process_set or not pairs_up:
            raise NotImplementedError(
                f"Adasum needs the global process set, and 2, 4, 8... ranks. The job has {size}."
            )
        self.backward_passes_per_step = passes
        self._combiner = DeltaCombiner(settings)
        weakref.finalize(self, self._combiner.detach).atexit = False
        self._add_slots(self._new_slots())

    def _add_slots(self, slots: list[Slot]) -> None:
        self._combiner.add(slots)

    def set_backward_passes_per_step(self, passes: int) -> None:
        _check_passes(passes)
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Does nothing: gradients stay local."""

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        raise AssertionError("skip_synchronize() can't be used with Adasum")
        yield

    @_marked_step
    @torch._disable_dynamo
    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._find_new_parameters()
        return self._combiner.step(lambda: self._local.step(*args, **kwargs))

    @torch._disable_dynamo
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._combiner.detach()
        self._local.zero_grad(*args, **kwargs)
        self._combiner.begin_step()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._local.load_state_dict(*args, **kwargs)


def _natural_order(name: str) -> tuple[list[Any], str]:
    """Keeps layer 2 before layer 10, so that neighbours in backward share a bucket."""
    parts = re.split("([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _check_passes(passes: int) -> None:
    if passes <= 0 or passes != int(passes):
        raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes}")


def _group(slots: list[Slot], groups: Any) -> Iterator[Sequence[Slot]]:
    chosen: list[Sequence[Slot]]
    if isinstance(groups, int):
        chosen = split_list([slot for slot in slots if slot.parameter.requires_grad], groups)
    else:
        places = {slot.parameter: place for place, slot in enumerate(slots)}
        members = [sorted(places[p] for p in group if p in places) for group in groups]
        chosen = [[slots[place] for place in group] for group in members]
    grouped = {slot for group in chosen for slot in group}
    for group in chosen + [[slot] for slot in slots if slot not in grouped]:
        for part in split_by_device(group):
            yield from split_list(part, -(-len(part) // MAX_GROUP_TENSORS))


def _check_groups(groups: Any) -> None:
    if groups is None or isinstance(groups, int):
        return
    members = [parameter for group in groups for parameter in group]
    if not all(isinstance(parameter, Tensor) for parameter in members):
        raise ValueError("groups must hold the optimizer's parameters")
    if len(set(members)) < len(members):
        raise ValueError("a parameter can appear only once in groups")


def _read_names(named_parameters: Iterable[Any], parameters: list[Tensor]) -> dict[Tensor, str]:
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) tuples, as model.named_parameters() does"
        )
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"the names in named_parameters must be unique, unlike {repeated}")
    names = {parameter: str(name) for name, parameter in pairs}
    if unnamed := [tuple(p.shape) for p in parameters if p not in names]:
        raise ValueError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters, "
            f"with the shapes {unnamed[:10]}"
        )
    return names


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> torch.optim.Optimizer:
    """Returns an optimizer that reduces the ranks' gradients before each step.

    It is an instance of a subclass of the optimizer's class, and shares the optimizer's state.
    """
    _check_passes(backward_passes_per_step)
    factors = predivide_factors(gradient_predivide_factor, op)
    groups = resolve_groups(num_groups, groups)
    _check_groups(groups)
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not registered: pass it to init() or add_process_set()")
    if isinstance(optimizer, _Wrapper):
        optimizer = optimizer._local
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    names = {} if named_parameters is None else _read_names(named_parameters, parameters)

    adasum = op == Adasum and (runtime.topology.size > 1 or is_elastic())
    base = _DistributedAdasumOptimizer if adasum else _DistributedOptimizer
    cls = type(type(optimizer).__name__, (base, type(optimizer)), {"__module__": __name__})
    wrapper: Any = object.__new__(cls)
    vars(wrapper).update(_local=optimizer, _parameter_names=names, _known=set())
    settings = Settings(op, *factors, compression, sparse_as_dense, process_set)
    wrapper._set_up(settings, backward_passes_per_step, groups)
    return wrapper
