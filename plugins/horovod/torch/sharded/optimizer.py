"""What a DistributedOptimizer steps, zeroes and loads in place of the plain optimizer."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from horovod.common.agreement import Comparison, fingerprint
from horovod.common.constants import ALLREDUCE, Max
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.runtime import runtime
from horovod.common.shares import trading
from horovod.common.shares.parts import Holding
from horovod.torch import fingerprints
from horovod.torch.buckets import Settings
from horovod.torch.compiler import never_compiled
from horovod.torch.grad_guard import raw_grad
from horovod.torch.grad_memory import find_shared_memory
from horovod.torch.reducer import Reducer
from horovod.torch.roster import Roster
from horovod.torch.rounds import Rounds
from horovod.torch.sharded import state_dicts
from horovod.torch.sharded.partial import PartialGradients
from horovod.torch.sharded.plan import Plan, Planner
from horovod.torch.sharded.rounds import ShardRounds, reduces_by_rows
from horovod.torch.sharded.state import Shares
from horovod.torch.sharded.suitability import shards_by_rows
from horovod.torch.sharded.update import Update
from horovod.torch.step_states import LOCAL, Event, Phase
from horovod.torch.wrapper import Wrapper, helper_of


@never_compiled
class Sharded:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        roster: Roster,
        settings: Settings,
        passes_per_step: int,
        master_weights: bool,
    ) -> None:
        self._optimizer, self._roster, self._settings = optimizer, roster, settings
        self._by_rows = shards_by_rows(optimizer)
        self._planner = Planner(roster, settings.process_set, self._by_rows)
        self._partials = PartialGradients()
        self._checked_plan: Plan | None = None
        self.shares = Shares(optimizer, roster, master_weights)
        rounds = functools.partial(ShardRounds, self._planner, self._partials)
        self.engine = Reducer(
            roster, settings, passes_per_step, rounds if reduces_by_rows(settings) else Rounds
        )
        self._partials.meet = functools.partial(_meet, weakref.ref(self.engine), self._partials)
        weakref.finalize(self, self._partials.forget).atexit = False

    def plan(self) -> Plan:
        return self._planner.plan_for(self.engine.present_layout())

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            kwargs["closure"] = _once(loss)
        plan = self.plan()
        if plan.members > 1 and self.engine.phase in LOCAL:
            self._require_equal_gradients(plan)
        if plan is not self._checked_plan:
            _refuse_shared_memory(plan)
            self._checked_plan = plan
        if self._partials.plan is not plan:  # Parameters came after the gradients were reduced.
            self._partials.make_whole()
        comparison = self._compare_ranks(plan)
        self.shares.follow(plan)
        Update(self._optimizer, plan, self.shares, self._partials, self._by_rows).run(**kwargs)
        if comparison:
            _require_agreement(comparison)
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        if type(self._optimizer).zero_grad is torch.optim.Optimizer.zero_grad:
            set_to_none = args[0] if args else kwargs.get("set_to_none", True)
            for group in self._optimizer.param_groups:
                self._partials.before_zeroing(group["params"], set_to_none)
        return self._optimizer.zero_grad(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self.shares.is_whole or self.shares.members > 1:  # The latter raises.
            return self._optimizer.state_dict(*args, **kwargs)
        with self.shares.showing(self.shares.holding().parts):
            return self._optimizer.state_dict(*args, **kwargs)

    def full_state_dict(self) -> dict[str, Any]:
        was_whole = self._optimizer.state if self.shares.is_whole else None
        team = self._settings.process_set if self._roster.is_member() else None
        parts = trading.gather_all(self.shares.holding(), team)
        with self.shares.showing(parts):
            state = self._optimizer.state_dict()
        if was_whole is not None:
            self._optimizer.state = was_whole
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return state_dicts.load(self._optimizer, self.shares, self._by_rows, *args, **kwargs)

    def names(self) -> list[str]:
        """In the order of a state_dict."""
        names = self._roster.names()
        return [names[p] for group in self._optimizer.param_groups for p in group["params"]]

    def take_state_from(
        self, root_rank: int, holdings: Callable[[Hashable], Sequence[Holding]] | None = None
    ) -> None:
        """`holdings` gives those with a stamp, if this rank has more than its present one."""

        def present(stamp: Hashable) -> list[Holding]:
            return [it for it in [self.shares.holding()] if it.stamp == stamp]

        self.shares.take_from(root_rank, self.plan(), holdings or present)

    def _compare_ranks(self, plan: Plan) -> Comparison | None:
        """Unsharded, such differences would show in the replicas. Here they would pass unseen."""
        if not plan.process_set or plan.members == 1:
            return None
        texts = [
            sorted((str(key), text) for key, value in group.items() if (text := _digits(value)))
            for group in self._optimizer.param_groups
        ]
        entries = sum(map(bool, self._optimizer.state.values())) if self.shares.is_whole else 0
        numbers = fingerprint(texts), 2 * entries + self.shares.is_whole
        return Comparison("sharded_step" + plan.tag, numbers, plan.process_set.process_set_id)

    def _require_equal_gradients(self, plan: Plan) -> None:
        """For a step inside skip_synchronize() that no reduction has preceded."""
        assert plan.process_set
        groups = [[raw_grad(place.parameter) for place in stage] for stage in plan.stages]
        partials = [it for stage in self._partials.by_stage() for it in stage]
        is_mixed = any(raw_grad(it.place.parameter) is not None for it in partials)
        values = fingerprints.encode(fingerprints.fingerprint(groups))
        how = "local_gradients" + plan.tag, plan.process_set.process_set_id, Max
        runtime.session.run(ALLREDUCE, values, values, *how)
        dtypes = {place.parameter.dtype for place in plan.places.values()}
        tolerance = fingerprints.tolerance_between_hosts(dtypes)
        if is_mixed or fingerprints.first_disagreement(values, tolerance) is not None:
            raise NotImplementedError(
                "A sharded optimizer can't step on each rank's own gradients, because a rank has "
                "only its share of the state. Call synchronize() before skip_synchronize()."
            )


def sharded_of(optimizer: object) -> Sharded | None:
    target = helper_of(optimizer).target if isinstance(optimizer, Wrapper) else None
    return target if isinstance(target, Sharded) else None


def _meet(engine: Callable[[], Reducer | None], partials: PartialGradients) -> bool:
    if (reducer := engine()) is None or reducer.phase not in (Phase.FENCED, Phase.AVERAGED):
        return False
    reducer.handle(Event.ON_SHARES)
    return bool(partials.by_stage())


def _digits(setting: object) -> str:
    """Only six, since hosts may round a schedule differently. A GPU is not waited for."""
    if isinstance(setting, tuple):
        return ",".join(map(_digits, setting))
    is_tensor = isinstance(setting, torch.Tensor) and setting.is_cpu and setting.numel() == 1
    is_number = isinstance(setting, float | int) and not isinstance(setting, bool)
    return f"{float(setting):.6g}" if is_tensor or is_number else ""  # type: ignore[arg-type]


def _once(loss: Any) -> Callable[[], Any]:
    losses = [loss]

    def closure() -> Any:
        if not losses:
            raise NotImplementedError("A sharded optimizer can call its closure only once a step.")
        return losses.pop()

    return closure


def _refuse_shared_memory(plan: Plan) -> None:
    places = list(plan.places.values())
    if found := find_shared_memory([place.parameter.detach() for place in places]):
        raise NotImplementedError(
            f"The parameters {[places[position].name for position in found]} share memory, so "
            "different ranks would update the same weights. Tie weights by giving both modules "
            "one Parameter."
        )


def _require_agreement(comparison: Comparison) -> None:
    rates, states = (lowest != highest for lowest, highest in comparison.ranges())
    if states:
        raise HorovodMismatchError(
            "The ranks of a sharded optimizer stepped with different states. After "
            "load_state_dict() on one rank, call hvd.broadcast_optimizer_state() on all."
        )
    if rates:
        raise HorovodMismatchError(
            "The ranks of a sharded optimizer stepped with different learning rates or other "
            "settings. Step the scheduler on every rank, and average any metric that it follows."
        )
