"""Makes collectives differentiable, to any order."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from horovod.common.agreement import Comparison
from horovod.common.exceptions import HorovodMismatchError

# A blocking collective, as a function of its tensors and its name. Autograd does not look inside.
Step = Callable[[Sequence[Tensor], str | None], Sequence[Tensor]]


class Rules(NamedTuple):
    """A collective and its derivatives.

    `gradient` follows Horovod's definitions, some of which are the adjoint of `forward` times a
    factor. `transposed` is the exact adjoint of `gradient`, so that the factor applies only once.
    """

    forward: Step
    gradient: Step
    transposed: Step

    def of_gradient(self) -> "Rules":
        return Rules(self.gradient, self.transposed, self.gradient)


class _Tally:
    """Counts the differentiable calls that share a name and a process set."""

    def __init__(self) -> None:
        self.forwards = self.backwards = self.forwards_since_backward = 0


# The graphs' nodes keep a tally alive.
_tallies: weakref.WeakValueDictionary[tuple[str | None, int | None], _Tally]
_tallies = weakref.WeakValueDictionary()


class _Call:
    """Tells one forward call from the others of its name, in terms that all ranks share."""

    def __init__(self, name: str | None, set_id: int | None) -> None:
        self.name, self.set_id = name, set_id
        self._tally = tally = _tallies.setdefault((name, set_id), _Tally())
        tally.forwards += 1
        tally.forwards_since_backward += 1
        self._forwards, self._backwards = tally.forwards, tally.backwards
        self._place = tally.forwards_since_backward

    def begin_backward(self) -> str:
        """Checks that all ranks differentiate this call. Returns the name for its gradient."""
        tally = self._tally
        # Totals would differ on an elastic newcomer, so the ranks compare distances. They count
        # from both ends, since a call in between may have needed a gradient on only some ranks.
        mine = tally.backwards - self._backwards, self._place, tally.forwards - self._forwards
        tally.backwards += 1
        tally.forwards_since_backward = 0
        stem = f"{self.name}.grad" if self.name else "noname.grad"
        backwards, place, age = Comparison(f"{stem}.order", mine, self.set_id).ranges()
        if backwards[0] != backwards[1] or (place[0] != place[1] and age[0] != age[1]):
            which = f"collectives named {self.name!r}" if self.name else "unnamed collectives"
            raise HorovodMismatchError(
                f"the ranks are computing the gradients of different {which}: all must call "
                "backward() on the same results, in the same order"
            )
        return stem if self.name else f"{stem}.~{age[1]}"


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rules: Rules, call: _Call, wire_name: str | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rules, ctx.call = rules, call
        return tuple(rules.forward(tensors, wire_name))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rules, call = ctx.rules.of_gradient(), ctx.call
        wire_name = call.begin_backward()
        if not _needs_gradient(gradients):
            return None, None, None, *rules.forward(gradients, wire_name)
        again = _Call(wire_name if call.name else None, call.set_id)
        return None, None, None, *_Collective.apply(rules, again, wire_name, *gradients)


def is_needed_for(tensor: Tensor) -> bool:
    """If not, a collective on this one tensor can spare itself the making of its Rules."""
    return tensor.requires_grad and torch.is_grad_enabled()


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def run(
    rules: Rules, tensors: Sequence[Tensor], name: str | None, set_id: int | None
) -> Sequence[Tensor]:
    """Runs the collective, and records it in the graph if one of the tensors needs a gradient."""
    if not _needs_gradient(tensors):
        return rules.forward(tensors, name)
    return _Collective.apply(rules, _Call(name or None, set_id), name, *tensors)
