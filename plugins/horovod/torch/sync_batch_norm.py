"""Batch normalization over the batches of all ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from horovod.common.constants import Sum
from horovod.common.runtime import runtime
from horovod.torch.reductions import allreduce_


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _global_statistics(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean and biased variance, and the element count, in float64 on the device."""
    channels = values.size(1)
    sums = values.new_zeros(2 * channels + 1, dtype=torch.float64)
    if count := values.numel() // channels:
        variance, mean = (
            x.double() for x in torch.var_mean(values, _other_dims(values), correction=0)
        )
        sums = torch.cat([mean, variance + mean * mean, mean.new_ones(1)]) * count
    # Blocking calls can share a name, and a repeated name is faster than none.
    allreduce_(sums, name=f"sync_batch_norm.{channels}", op=Sum)
    mean, mean_square = (sums[:-1] / sums[-1]).chunk(2)
    return mean, (mean_square - mean * mean).clamp_(min=0), sums[-1]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: tuple[Tensor, Tensor, Tensor],
        eps: float,
    ) -> Tensor:
        dtype = torch.promote_types(values.dtype, torch.float32)
        mean, variance, count = statistics
        mean, variance = mean.to(dtype), variance.to(dtype)
        scale, shift = (None if x is None else x.to(dtype) for x in (weight, bias))
        ctx.save_for_backward(values, scale, mean, (variance + eps).rsqrt(), count)
        return torch.nn.functional.batch_norm(values, mean, variance, scale, shift, eps=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, scale, mean, inverse_deviation, count = ctx.saved_tensors
        dims, per_channel = _other_dims(values), (-1, *[1] * (values.dim() - 2))
        gradient = _widened(gradient)
        normalized = (values - mean.view(per_channel)).mul_(inverse_deviation.view(per_channel))
        for_bias, for_weight = gradient.sum(dims), (gradient * normalized).sum(dims)
        for_values = None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([for_bias, for_weight]).double()
            allreduce_(sums, name=f"sync_batch_norm.{len(mean)}.grad", op=Sum)
            offset, slope = (sums / count).to(mean.dtype).view(2, *per_channel)
            factor = inverse_deviation if scale is None else inverse_deviation * scale
            for_values = normalized.mul_(-slope).add_(gradient).sub_(offset)
            for_values.mul_(factor.view(per_channel))
        _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        return (
            for_values,
            for_weight if needs_weight else None,
            for_bias if needs_bias else None,
            None,
            None,
        )


class SyncBatchNorm(_BatchNorm):
    """Its training statistics span all ranks, weighted by their numbers of elements."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        uses_batch = self.training or self.running_mean is None
        if not uses_batch or runtime.topology.size == 1:
            return super().forward(input)
        self._check_input_dim(input)
        return self._normalize(input)

    @torch._disable_dynamo
    def _normalize(self, values: Tensor) -> Tensor:
        with torch.no_grad():
            statistics = _global_statistics(_widened(values))
            if self.training and self.track_running_stats:
                self._update_running_statistics(*statistics)
        return _Normalize.apply(values, self.weight, self.bias, statistics, self.eps)

    def _update_running_statistics(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        self.num_batches_tracked.add_(1)
        weight = self.momentum
        if weight is None:
            weight = self.num_batches_tracked.double().reciprocal()
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, batch in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.copy_(running + (batch - running) * weight)
