"""Batch normalization over the batches of all ranks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from horovod.common.constants import GLOBAL_SET_ID, Sum
from horovod.common.runtime import runtime
from horovod.torch import differentiable, steps
from horovod.torch.compiler import never_compiled
from horovod.torch.layer_identity import Identity, layers, sum_over_ranks


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _global_statistics(values: Tensor, layer: Identity) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean and biased variance, and the element count, in float64 on the device."""
    channels = values.size(1)
    sums = values.new_zeros(2 * channels + 1, dtype=torch.float64)
    if count := values.numel() // channels:
        variance, mean = (
            x.double() for x in torch.var_mean(values, _other_dims(values), correction=0)
        )
        sums = torch.cat([mean, variance + mean * mean, mean.new_ones(1)]) * count
    sum_over_ranks(layer, sums)
    mean, mean_square = (sums[:-1] / sums[-1]).chunk(2)
    return mean, (mean_square - mean * mean).clamp_(min=0), sums[-1]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _recorded_sum(local: Tensor, total: Callable[[], Tensor]) -> Tensor:
    """Records total(), which must be the ranks' sum of `local`, as a function of `local`."""

    def add_up(tensors: Sequence[Tensor], name: str | None) -> Sequence[Tensor]:
        return steps.allreduce(tensors, name, GLOBAL_SET_ID, Sum)

    rules = differentiable.Rules(lambda *_: [total()], add_up, add_up)
    return differentiable.run(rules, [local], f"sync_batch_norm.{local.size(1)}", GLOBAL_SET_ID)[0]


def _sum_in_backward(local: Tensor, layer: Identity, forward_pass: int) -> Tensor:
    """Sums two numbers for each channel over the ranks."""

    def total() -> Tensor:
        sums = torch.cat([local.flatten(), local.new_zeros(1)]).double()
        sum_over_ranks(layer, sums, backward_of=forward_pass)
        return sums[:-1].view(local.shape).to(local.dtype)

    return _recorded_sum(local, total)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: tuple[Tensor, Tensor, Tensor],
        eps: float,
        layer: Identity,
    ) -> Tensor:
        dtype = torch.promote_types(values.dtype, torch.float32)
        mean, variance, count = statistics
        mean, variance = mean.to(dtype), variance.to(dtype)
        scale, shift = (None if x is None else x.to(dtype) for x in (weight, bias))
        ctx.save_for_backward(values, weight, mean, variance, count)
        ctx.eps, ctx.layer, ctx.forward_pass = eps, layer, layer.forwards
        return torch.nn.functional.batch_norm(values, mean, variance, scale, shift, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, mean, variance, count = ctx.saved_tensors
        needs_values, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        dims, per_channel = _other_dims(values), (-1, *[1] * (values.dim() - 2))
        # With create_graph=True, autograd records this function, which then can't work in place.
        recording = torch.is_grad_enabled()
        multiply = torch.mul if recording else Tensor.mul_
        gradient, centered = _widened(gradient), values - mean.view(per_channel)
        if recording and needs_values:
            # The saved statistics are constants to autograd. Make them functions of the values.
            moments = torch.stack([centered.sum(dims), centered.square().sum(dims)]) / count
            known = torch.stack([torch.zeros_like(variance), variance])
            drift, mean_square = _recorded_sum(moments, lambda: known)
            centered, variance = centered - drift.view(per_channel), mean_square - drift.square()
        inverse_deviation = (variance + ctx.eps).rsqrt()
        normalized = multiply(centered, inverse_deviation.view(per_channel))
        for_bias, for_weight = gradient.sum(dims), (gradient * normalized).sum(dims)
        for_values = None
        if needs_values:
            local = torch.stack([for_bias, for_weight])
            means = _sum_in_backward(local, ctx.layer, ctx.forward_pass) / count
            offset, slope = means.view(2, *per_channel)
            factor = inverse_deviation if weight is None else inverse_deviation * weight
            unscaled = multiply(normalized, -slope).add_(gradient).sub_(offset)
            for_values = multiply(unscaled, factor.view(per_channel))
        return (
            for_values,
            for_weight if needs_weight else None,
            for_bias if needs_bias else None,
            *[None] * 3,
        )


class SyncBatchNorm(_BatchNorm):
    """Batch norm whose training statistics span all ranks, weighted by element count."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layers.add(self)

    functools.update_wrapper(__init__, _BatchNorm.__init__, assigned=())  # Shows its signature.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is a layer of its own."""
        super().__setstate__(state)
        layers.add(self)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        uses_batch = self.training or self.running_mean is None
        if not uses_batch or runtime.topology.size == 1:
            return super().forward(input)
        self._check_input_dim(input)
        return self._normalize(input)

    @never_compiled
    def _normalize(self, values: Tensor) -> Tensor:
        layer = layers.identify(self)
        with torch.no_grad():
            statistics = _global_statistics(_widened(values), layer)
            if self.training and self.track_running_stats:
                self._update_running_statistics(*statistics)
        return _Normalize.apply(values, self.weight, self.bias, statistics, self.eps, layer)

    def _update_running_statistics(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        self.num_batches_tracked.add_(1)
        weight = self.momentum
        if weight is None:
            weight = self.num_batches_tracked.double().reciprocal()
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, batch in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.copy_(running + (batch - running) * weight)
