"""One step of the program's optimizer on this rank's share, and the gathering of the weights.

For the length of the step, the optimizer's groups and state are replaced by this rank's. That
happens inside the optimizer's own step(), so that the program's step hooks run once, and see the
real parameters.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from horovod.common._native import Op
from horovod.common.exceptions import HorovodInternalError
from horovod.common.runtime import runtime
from horovod.common.util import release
from horovod.torch.grad_guard import hidden, raw_grad, set_raw_grad
from horovod.torch.rounds import with_layout
from horovod.torch.sharded import blocks
from horovod.torch.sharded.partial import Partial, PartialGradients
from horovod.torch.sharded.plan import Place, Plan
from horovod.torch.sharded.state import Piece, Shares

_COUNTS_LISTS = release(torch.__version__) >= (2, 6)
# A parameter's group, its position there, this rank's piece of it, and that piece's gradient.
_Job = tuple[int, int, Piece, Tensor]


class Update:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        plan: Plan,
        shares: Shares,
        partials: PartialGradients,
        by_rows: bool,
    ) -> None:
        self._optimizer, self._plan, self._shares = optimizer, plan, shares
        self._partials, self._by_rows = partials, by_rows
        self._trained: set[Place] = set()
        self._jobs: list[list[_Job]] = [[] for _ in plan.stages]
        self._gathers: list[Op] = []
        self._depth = 0  # A subclass's step() may call its base's, which runs the hooks again.
        self._last_stage = contextlib.ExitStack()

    def run(self, **kwargs: Any) -> None:
        optimizer: Any = self._optimizer
        with (
            optimizer.register_step_pre_hook(self._begin),
            optimizer.register_step_post_hook(self._end) as end,
            self._last_stage,
        ):
            optimizer._optimizer_step_post_hooks.move_to_end(end.id, last=False)
            try:
                optimizer.step(**kwargs)
            except HorovodInternalError:
                self._await_failed_gathers()
                raise

    def _await_failed_gathers(self) -> None:
        """They write to the weights, which an elastic job is about to restore."""
        for gather in self._gathers:
            with contextlib.suppress(HorovodInternalError):
                gather.wait()
        for device in {it.parameter.device for it in self._trained if it.parameter.is_cuda}:
            torch.cuda.synchronize(device)

    def _begin(self, *_: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._find_jobs()
        self._shares.count_update()
        if not self._by_rows:
            self._last_stage.enter_context(self._only_own_gradients())
            jobs = [job for stage in self._jobs for job in stage]
            self._last_stage.enter_context(self._working_on(jobs))
            return
        step_without_hooks = type(self._optimizer).step.__wrapped__  # type: ignore[attr-defined]
        for stage, jobs in enumerate(self._jobs[:-1]):
            if jobs:
                with self._working_on(jobs):
                    step_without_hooks(self._optimizer)
            self._gather(stage)
        self._last_stage.enter_context(self._working_on(self._jobs[-1] if self._jobs else []))

    def _end(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        self._last_stage.close()
        stages = range(len(self._jobs))
        for stage in stages[-1:] if self._by_rows else stages:
            self._gather(stage)
        # So that autograd refuses a graph from before the step.
        weights: list[Any] = [place.parameter for place in self._trained]
        for some in [weights] if _COUNTS_LISTS else weights:
            increment_version(some)
        runtime.session.wait_all(self._gathers)

    def _find_jobs(self) -> None:
        pieces, partials, trained = self._shares.pieces, self._partials, self._trained
        for number, group in enumerate(self._optimizer.param_groups):
            found: Iterator[Any] = map(hidden.get, map(id, group["params"]))
            for position, partial in enumerate(found):
                if partial and partial.owner is partials:
                    place, gradient = partial.place, partial.gradient
                elif not (place := self._place_if_trained(group["params"][position])):
                    continue
                else:
                    gradient = raw_grad(place.parameter)
                trained.add(place)
                if place.rows is not None:
                    if not partial or partial.sparse_dim or len(place.deal.owners) > 1:
                        gradient = self._rows_of(place, partial, gradient)
                    self._jobs[place.stage].append((number, position, pieces[place.key], gradient))

    def _place_if_trained(self, parameter: Tensor) -> Place | None:
        """For a parameter whose gradient is whole, if it has one."""
        self._partials.find(parameter)  # It refuses another optimizer's.
        if raw_grad(parameter) is None:
            return None
        if id(parameter) not in self._plan.places:
            raise NotImplementedError(
                "A parameter with a gradient joined the sharded optimizer after the gradients "
                "were reduced. Add it before backward() or synchronize()."
            )
        return self._plan.places[id(parameter)]

    def _rows_of(self, place: Place, partial: Partial | None, whole: Tensor) -> Tensor:
        if partial:
            rows = place.own_rows(partial.gradient)
            return rows if self._by_rows else with_layout(rows, partial.sparse_dim)
        if whole.is_sparse and self._by_rows:
            return place.own_rows(whole.detach().to_dense())
        # Some optimizers write to the gradient, which would then differ between its rows.
        return place.own_rows(whole).detach().clone() if self._plan.members > 1 else whole

    @contextlib.contextmanager
    def _only_own_gradients(self) -> Iterator[None]:
        """An optimizer that hvd does not know keeps all its parameters, most with no gradient."""
        parameters = [place.parameter for place in self._trained]
        before = [(hidden.pop(id(it), None), raw_grad(it)) for it in parameters]
        for parameter in parameters:
            set_raw_grad(parameter, None)
        try:
            yield
        finally:
            for parameter, (partial, gradient) in zip(parameters, before, strict=True):
                set_raw_grad(parameter, gradient)
                if partial:
                    hidden[id(parameter)] = partial

    @contextlib.contextmanager
    def _working_on(self, jobs: list[_Job]) -> Iterator[None]:
        optimizer, shares = self._optimizer, self._shares
        groups = optimizer.param_groups
        real = [group["params"] for group in groups]
        shown = [[] if self._by_rows else list(each) for each in real]
        state = collections.defaultdict(dict, shares.common)
        if not self._by_rows:
            state.update((it.parameter, it.values) for it in shares.pieces.values() if it.values)
        targets, copies, blocked = [], [], []
        with torch.no_grad():
            for number, position, piece, gradient in jobs:
                target, weights = self._target_of(piece, gradient)
                state[target] = piece.values
                targets.append(target)
                if weights is not None:
                    copies.append((weights, target))
                if not self._by_rows:
                    shown[number][position] = target
                elif target.numel() > blocks.ELEMENTS and _suits_blocks(piece, groups[number]):
                    blocked.append(parts := blocks.Blocks(target, piece.values))
                    state.update(zip(parts.targets, parts.states, strict=True))
                    shown[number] += parts.targets
                else:
                    shown[number].append(target)
        for group, parameters in zip(groups, shown, strict=True):
            group["params"] = parameters
        optimizer.state = state
        try:
            yield
            with torch.no_grad():
                for weights, target in copies:
                    weights.copy_(target)
                for parts in blocked:
                    parts.keep_new_state()
        finally:
            for group, parameters in zip(groups, real, strict=True):
                group["params"] = parameters
            for target in targets:
                set_raw_grad(target, None)
            if not self._by_rows:
                shares.common = {k: v for k, v in state.items() if not isinstance(k, Tensor)}
                for (_, _, piece, _), target in zip(jobs, targets, strict=True):
                    piece.values = state[target]
            shares.lock()

    def _target_of(self, piece: Piece, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tensor for the optimizer to update, and the weights to copy it into, if others."""
        has_master = self._shares.has_master(piece.parameter)
        if not self._by_rows and not has_master:
            set_raw_grad(piece.parameter, gradient)
            return piece.parameter, None
        if piece.address != piece.parameter.data_ptr():
            piece.follow_parameter()
        target = weights = piece.weights
        if has_master:
            if piece.master is None:
                piece.master = weights.float()
            else:  # The program may have written to the weights, as by loading some.
                is_kept = piece.master.to(weights.dtype) == weights
                torch.where(is_kept, piece.master, weights, out=piece.master)
            target = piece.master.detach()
            vars(target).update(vars(piece.parameter))
        elif not piece.is_dense:
            target = weights.clone()  # A fused optimizer would run over the gaps.
        if gradient.is_sparse:
            gradient = gradient.to(target.dtype)
        elif gradient.dtype is not target.dtype or gradient.stride() != target.stride():
            gradient = torch.empty_like(target).copy_(gradient)
        if not self._by_rows:
            target.requires_grad_(piece.parameter.requires_grad)
        set_raw_grad(target, gradient)
        return target, None if target is weights else weights

    def _gather(self, stage: int) -> None:
        places = [place for place in self._plan.stages[stage] if place in self._trained]
        if places and self._plan.members > 1:
            weights = [place.parameter for place in places]
            self._gathers.append(self._plan.gather("weights", places, weights))


def _suits_blocks(piece: Piece, group: dict[str, Any]) -> bool:
    """The first step makes the state, which is to be one tensor for the piece."""
    return piece.parameter.is_cpu and bool(piece.values) and not group.get("fused")
