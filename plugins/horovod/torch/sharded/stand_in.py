"""What `.grad` shows of a gradient of which this rank has only some rows.

It has a shape and a dtype, and no memory. Anyone may zero it. PyTorch's clipping functions and
GradScaler may also do what they need to, which then happens on each owner's rows. All else raises.
"""

import collections
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_flatten, tree_map

from horovod.common.constants import Max
from horovod.torch.compiler import never_compiled

if TYPE_CHECKING:
    from horovod.torch.sharded.partial import Partial, PartialGradients

aten: Any = torch.ops.aten
# Without it, a compiled kernel or an extension that is handed a stand-in would read address 0.
_forbid_address = getattr(torch._C, "_set_throw_on_mutable_data_ptr", lambda tensor: None)


class StandIn(Tensor):
    partial: "Partial"
    may_compute: bool
    conversion: dict[str, Any] | None = None  # It stands for a copy, as Module.to() asks for.
    is_abs = False  # PyTorch 2.1 takes the largest magnitude with abs().max().
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, partial: "Partial", may_compute: bool, **form: Any) -> "StandIn":
        like = partial.gradient
        form = {"dtype": like.dtype, "device": like.device} | form
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), **form)
        _forbid_address(self)
        self.partial, self.may_compute = partial, may_compute
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.partial.place.name}, in shares on the ranks>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.refuse("pickle")

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """The built-in one would change only this object, which the program then drops."""
        partial, gradient = self.partial, self.partial.gradient
        if not isinstance(value, StandIn):
            gradient.data = value
            partial.reveal()
        elif value.partial is not partial or value.is_abs:
            value.refuse("an assignment")
        elif value.conversion is not None:
            gradient.data = aten._to_copy(gradient.detach(), **value.conversion)

    def refuse(self, use: object) -> NoReturn:
        raise NotImplementedError(
            f"The optimizer is sharded, so this rank has only its share of the gradient of "
            f"{self.partial.place.name}, and {use} needs all of it. Before step(), "
            "clip_grad_norm_(), clip_grad_value_() and GradScaler work on the shares. For any "
            "other use of `.grad`, call optimizer.synchronize() on every rank after backward(), "
            "and then step() inside `with optimizer.skip_synchronize():`."
        )

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, func.overloadpacket
        first = args[0] if isinstance(args[0], list | tuple) else args[:1]
        stand_ins = [it for it in tree_flatten((args, kwargs))[0] if isinstance(it, StandIn)]
        for derived in [it for it in stand_ins if it.conversion is not None or it.is_abs]:
            if derived.is_abs and func is aten.max.default:
                return _norms([StandIn(derived.partial, True)], float("inf"))[0]
            derived.refuse(func)
        if not (unfinished := [it for it in stand_ins if not it.partial.is_whole]):
            return func(*tree_map(_real, args), **tree_map(_real, kwargs))
        one = unfinished[0]
        if op in (aten.detach, aten.alias, aten._to_copy):
            return _derive(one, op, kwargs)
        if op in (aten.zero_, aten._foreach_zero_):
            _zero(first)
            return args[0] if op is aten.zero_ else None
        is_allowed = all(it.may_compute and it.partial.is_current for it in unfinished)
        if not is_allowed or len(stand_ins) != sum(isinstance(it, StandIn) for it in first):
            one.refuse(func)
        return _compute(one, func, first, args[1:], kwargs)


# Without this, clipping would loop over the gradients in Python.
getattr(_foreach_utils, "_foreach_supported_types", []).append(StandIn)

_ELEMENTWISE = (aten.mul_, aten.clamp_)
_ELEMENTWISE_ON_LISTS = (aten._foreach_mul_, aten._foreach_clamp_min_, aten._foreach_clamp_max_)


def _compute(one: StandIn, func: Any, tensors: Sequence[Tensor], rest: Any, kwargs: Any) -> Any:
    op = func.overloadpacket
    if op in _ELEMENTWISE:
        for rows in _rows_to_write(tensors, *rest, *kwargs.values()):
            func(rows, *rest, **kwargs)
        return one
    if op in _ELEMENTWISE_ON_LISTS:
        if own := _rows_to_write(tensors, *rest):
            func(own, *rest, **kwargs)
        return None
    if op in (aten._foreach_norm, aten.linalg_vector_norm):
        norms = _norms(tensors, float(rest[0] if rest else 2), kwargs.get("dtype"))
        return norms if op is aten._foreach_norm else norms[0]
    if op is aten._amp_foreach_non_finite_check_and_unscale_:
        return _unscale(func, tensors, *rest)
    if op is aten.abs:
        magnitudes = StandIn(one.partial, True)
        magnitudes.is_abs = True
        return magnitudes
    one.refuse(func)


def _real(value: Any) -> Any:
    return value.partial.gradient if isinstance(value, StandIn) else value


def _unfinished(tensor: Tensor) -> "Partial | None":
    return tensor.partial if isinstance(tensor, StandIn) and not tensor.partial.is_whole else None


def _derive(source: StandIn, op: Any, kwargs: dict[str, Any]) -> StandIn:
    form = {key: kwargs[key] for key in ("dtype", "device") if kwargs.get(key) is not None}
    result = StandIn(source.partial, source.may_compute, **form)
    result.conversion = kwargs if op is aten._to_copy else None
    return result


def _zero(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        _real(tensor).detach().zero_()
        if partial := _unfinished(tensor):
            partial.reveal()


def _rows_to_write(tensors: Sequence[Tensor], *operands: Any) -> list[Tensor]:
    found, numbers = [], [float(it) for it in operands if it is not None]
    for tensor in tensors:
        if partial := _unfinished(tensor):
            partial.note_write(*numbers)
        if (rows := partial.own_rows() if partial else _real(tensor)) is not None:
            found.append(rows)
    return found


def _owners_that_meet(
    tensors: Sequence[Tensor], needs: "Callable[[Partial], bool]", use: str
) -> "list[PartialGradients]":
    """The optimizers for whose gradients all ranks now call a collective."""
    by_owner = collections.defaultdict(list)
    for tensor in tensors:
        if (partial := _unfinished(tensor)) and needs(partial):
            by_owner[partial.owner].append(tensor)
    met = [owner for owner in by_owner if owner.meet()]
    for owner, (tensor, *_) in by_owner.items():
        if owner not in met and isinstance(tensor, StandIn) and not tensor.partial.is_whole:
            tensor.refuse(use)
    return met


def _norms(tensors: Sequence[Tensor], order: float, dtype: Any = None) -> list[Tensor]:
    def lacks_norm(partial: "Partial") -> bool:
        return not partial.norm or partial.norm[0] != order

    for owner in _owners_that_meet(tensors, lacks_norm, "a norm, once step() has begun,"):
        owner.measure(order)
    norms = []
    for tensor in tensors:
        if (partial := _unfinished(tensor)) and partial.norm:
            real_dtype = torch.finfo(tensor.dtype).dtype
            norms.append(partial.norm[1].to(tensor.device, dtype or getattr(torch, real_dtype)))
        else:
            norms.append(torch.linalg.vector_norm(_real(tensor), order, dtype=dtype))
    return norms


def _unscale(func: Any, tensors: Sequence[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    owners = _owners_that_meet(tensors, lambda _: True, "GradScaler, once step() has begun,")
    if own := _rows_to_write(tensors, factor):
        func(own, found_inf, factor)
    for owner in owners:
        owner.reduce("found_inf", found_inf, Max)
