"""DistributedOptimizer."""

import collections
import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod.common.constants import Adasum, Average
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import forces_exchange, is_elastic, runtime
from horovod.common.util import num_rank_is_power_2, predivide_factors, resolve_groups
from horovod.torch.adasum import DeltaCombiner
from horovod.torch.buckets import Settings
from horovod.torch.compiler import never_compiled
from horovod.torch.compression import Compression
from horovod.torch.reducer import OUTSIDE_GRAPHS, Reducer
from horovod.torch.reductions import allreduce
from horovod.torch.roster import Roster
from horovod.torch.sharded.optimizer import Sharded
from horovod.torch.sharded.state import Locked
from horovod.torch.step_states import Event, Phase
from horovod.torch.streams import refuse_capture
from horovod.torch.wrapper import Wrapper, helper_of, original_of, wrap


def _marked_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps PyTorch from adding the step hooks, which the wrapped optimizer's step runs."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


@dataclasses.dataclass(eq=False)
class _Helper:
    """All that a wrapper keeps, in one object so that it hides no attribute of the optimizer."""

    optimizer: torch.optim.Optimizer
    target: Any  # What steps and holds the state: the optimizer, or its Sharded.
    settings: Settings
    engine: Any  # A Reducer, or for Adasum a DeltaCombiner.
    roster: Roster
    is_distributed: bool
    skips_synchronize: bool = False

    @property
    def has_peers(self) -> bool:
        return self.is_distributed and self.roster.is_member()

    def refuse_capture(self, method: str) -> None:
        """Even with nothing left to reduce now, a replay would meet unreduced gradients."""
        if self.has_peers:
            refuse_capture(f"A DistributedOptimizer's {method}()", OUTSIDE_GRAPHS)


class _DistributedBase(Wrapper):
    @property
    def _parameter_names(self) -> dict[Tensor, str]:
        return helper_of(self).roster.names()

    @property
    def backward_passes_per_step(self) -> int:
        return helper_of(self).engine.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        _check_passes(passes)
        helper_of(self).engine.set_passes_per_step(passes)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return helper_of(self).target.state_dict(*args, **kwargs)

    def add_param_group(self, *args: Any, **kwargs: Any) -> Any:
        result = original_of(self).add_param_group(*args, **kwargs)
        helper_of(self).engine.follow_roster()
        return result


class _ReducingOptimizer(_DistributedBase):
    def synchronize(self) -> None:
        """Waits until `.grad` holds the reduced gradient, for every parameter."""
        helper = helper_of(self)
        helper.refuse_capture("synchronize")
        helper.engine.follow_roster()
        helper.engine.handle(Event.SYNCHRONIZE)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this, step() relies on an earlier synchronize()."""
        helper = helper_of(self)
        before, helper.skips_synchronize = helper.skips_synchronize, True
        try:
            yield
        finally:
            helper.skips_synchronize = before

    @_marked_step
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        helper = helper_of(self)
        helper.refuse_capture("step")
        as_is = helper.skips_synchronize or closure is not None
        if not as_is and helper.engine.phase is Phase.SYNCHRONIZED:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(), so the gradients are reduced again. "
                "Call it inside `with optimizer.skip_synchronize():`.",
                stacklevel=2,
            )
        helper.engine.follow_roster()
        helper.engine.handle(Event.STEP_AS_IS if as_is else Event.STEP)
        if closure is not None:
            kwargs["closure"] = lambda: _evaluate(helper, closure)
        loss = helper.target.step(**kwargs)
        helper.engine.handle(Event.STEP_ENDS)
        helper.engine.after_update()
        return loss

    @never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        helper = helper_of(self)
        helper.engine.before_zero_grad()
        helper.engine.follow_roster()
        result = helper.target.zero_grad(*args, **kwargs)
        helper.engine.handle(Event.ZERO_GRAD_ENDS)
        return result

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        helper_of(self).engine.before_load()
        return helper_of(self).target.load_state_dict(*args, **kwargs)


class _ShardedOptimizer(_ReducingOptimizer):
    def full_state_dict(self) -> dict[str, Any]:
        """A collective: returns on every rank the plain optimizer's state_dict, on the CPU."""
        return helper_of(self).target.full_state_dict()


def _evaluate(helper: _Helper, closure: Callable[[], Any]) -> Any:
    loss = closure()
    helper.engine.follow_roster()
    if helper.skips_synchronize:
        helper.engine.handle(Event.STEP_AS_IS)
        return loss
    helper.engine.handle(Event.CLOSURE_ENDS)
    if helper.has_peers and isinstance(helper.optimizer, torch.optim.LBFGS):
        # The line search must take the same decisions on every rank.
        loss, settings = torch.as_tensor(loss).detach(), helper.settings
        name = "lbfgs.loss" + helper.engine.tag
        return allreduce(loss, name=name, op=settings.op, process_set=settings.process_set)
    return loss


class _AdasumOptimizer(_DistributedBase):
    def synchronize(self) -> None:
        """Does nothing: gradients stay local."""

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        raise AssertionError("skip_synchronize() can't be used with Adasum")
        yield

    @_marked_step
    @never_compiled
    def step(self, *args: Any, **kwargs: Any) -> Any:
        helper = helper_of(self)
        helper.refuse_capture("step")
        helper.engine.follow_roster()
        return helper.engine.step(lambda: helper.optimizer.step(*args, **kwargs))

    @never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        helper = helper_of(self)
        helper.engine.unwatch()
        result = helper.optimizer.zero_grad(*args, **kwargs)
        helper.engine.follow_roster()
        helper.engine.watch()
        return result

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return original_of(self).load_state_dict(*args, **kwargs)


def _check_passes(passes: int) -> None:
    if passes <= 0 or passes != int(passes):
        raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes}")


def _check_adasum(process_set: ProcessSet, parameters: list[Tensor]) -> None:
    size = runtime.topology.size
    # With NCCL it is the hosts that pair up, and only the first step finds out whether they can.
    pairs_up = num_rank_is_power_2(size) or any(parameter.is_cuda for parameter in parameters[:1])
    if process_set is not global_process_set or not pairs_up:
        raise NotImplementedError(
            f"Adasum needs the global process set, and 2, 4, 8... ranks. The job has {size}."
        )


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
    *,
    sharded: bool = False,
    master_weights: bool = False,
) -> torch.optim.Optimizer:
    """Returns an optimizer that reduces the ranks' gradients before each step.

    It is an instance of a subclass of the optimizer's class, and shares the optimizer's state.
    With `sharded`, each rank keeps and updates only its share of that state, and with
    `master_weights` also a float32 copy of its share of the 16-bit parameters.
    """
    if master_weights and not sharded:
        raise ValueError("master_weights=True needs sharded=True")
    if sharded and op == Adasum:
        raise NotImplementedError("Adasum can't be sharded: each rank takes a whole step first")
    _check_passes(backward_passes_per_step)
    factors = predivide_factors(gradient_predivide_factor, op)
    groups = resolve_groups(num_groups, groups)
    _check_groups(groups)
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not registered: pass it to init() or add_process_set()")
    if isinstance(optimizer, Wrapper):
        optimizer = original_of(optimizer)
    if isinstance(getattr(optimizer, "state", None), Locked):
        raise NotImplementedError(
            "This optimizer's state is in shares, so it can't be wrapped again. Go on with its "
            "DistributedOptimizer, or load that one's full_state_dict() into a new optimizer."
        )
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    names = {} if named_parameters is None else _read_names(named_parameters, parameters)

    settings = Settings(op, *factors, compression, sparse_as_dense, process_set, groups)

    roster, passes = Roster(optimizer, names, process_set), backward_passes_per_step
    is_distributed = runtime.topology.size > 1 or is_elastic() or forces_exchange()
    base: type[_DistributedBase]
    engine: Reducer | DeltaCombiner
    target: Any = optimizer
    if sharded:
        target = Sharded(optimizer, roster, settings, passes, master_weights)
        base, engine, is_distributed = _ShardedOptimizer, target.engine, True
    elif op == Adasum and is_distributed:
        _check_adasum(process_set, parameters)
        base, engine = _AdasumOptimizer, DeltaCombiner(roster, settings, passes)
    else:
        base, engine = (
            _ReducingOptimizer,
            Reducer(roster if is_distributed else None, settings, passes),
        )
    helper = _Helper(optimizer, target, settings, engine, roster, is_distributed)
    wrapper = wrap(optimizer, base, __name__, helper)
    weakref.finalize(wrapper, engine.detach).atexit = False
    engine.follow_roster()
    return wrapper
