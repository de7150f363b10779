"""A few numbers that stand for many tensors, with which ranks find out that their tensors differ.

A fingerprint is a list of positive floats, compared by their ratios. It is not a checksum, because
hosts with other processors or thread counts round the same clipping differently.
"""

import itertools
import math
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from horovod.torch.tensors import resolved

_MISSING, _ZERO, _NOT_FINITE = 1e-200, 1e-150, 1e150
# Of a larger tensor, only the first row is in the sample. Its norm is taken row by row, because a
# float32 norm over many elements loses digits.
_LARGE_ELEMENTS = 1 << 16
_is_sparse = operator.attrgetter("is_sparse")
# Besides one norm for each tensor, a group has this many fields for the signs.
SIGN_FIELDS = 2


def tolerance_between_hosts(dtypes: Iterable[torch.dtype]) -> float:
    return max(1e-3, *(4 * torch.finfo(dtype).eps for dtype in dtypes))


def positive(value: float) -> float:
    return min(max(value, _ZERO), _NOT_FINITE) if math.isfinite(value) else _NOT_FINITE


def signed(value: float, scale: float) -> list[float]:
    """Two fields for a number of either sign, whose differences count relative to `scale`."""
    return [positive(scale + max(value, 0)), positive(scale + max(-value, 0))]


def real_values(tensor: Tensor) -> Tensor:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.view_as_real(resolved(values)) if values.is_complex() else values


def _summarize(tensors: list[Tensor]) -> Tensor:
    """Each tensor's norm, and then the sum of a sample of them all, which shows their signs."""
    if any(map(_is_sparse, tensors)) or any(map(Tensor.is_complex, tensors)):
        tensors = list(map(real_values, tensors))
    samples, parts = list(tensors), list(tensors)
    for index, count in enumerate(map(Tensor.numel, tensors)):
        if count > _LARGE_ELEMENTS:
            tensor = tensors[index]
            samples[index] = tensor[(0,) * (tensor.ndim - 1)][:_LARGE_ELEMENTS]
            if tensor.ndim > 1:
                parts[index] = torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.ndim)))
    return torch.stack([*torch._foreach_norm(parts), _flatten_dense_tensors(samples).sum()])


def _fetch(summaries: list[Tensor]) -> Iterator[list[float]]:
    """Each transfer waits for the GPU, so neighbours on one device share one."""
    for _, run in itertools.groupby(summaries, lambda summary: summary.device):
        alike = list(run)
        yield from map(Tensor.tolist, torch.cat(alike).cpu().split(list(map(len, alike))))


@torch.no_grad()
def fingerprint(groups: Sequence[Sequence[Tensor | float | None]]) -> list[float]:
    """Each group's tensors lie on one device. A number in a tensor's place is its own field."""
    present = [[it for it in group if isinstance(it, Tensor)] for group in groups]
    summaries = _fetch([_summarize(tensors) for tensors in present if tensors])
    fields: list[float] = []
    for group, tensors in zip(groups, present, strict=True):
        *norms, total = next(summaries) if tensors else [0.0]
        remaining = iter(n if _ZERO < n < _NOT_FINITE else positive(n) for n in norms)
        fields += [next(remaining) if isinstance(it, Tensor) else it or _MISSING for it in group]
        fields += signed(total, math.hypot(*norms))
    return fields


def encode(fields: Sequence[float]) -> "array[float]":
    """Prepares for an allreduce with Max, in which ranks that send zeros have no say."""
    return array("d", itertools.chain(fields, (1 / field for field in fields)))


def first_disagreement(reduced: Sequence[float], tolerance: float) -> int | None:
    """Takes the Max of the ranks' encoded fingerprints, and returns the index of a field."""
    count = len(reduced) // 2
    pairs = enumerate(zip(reduced[:count], reduced[count:], strict=True))
    return next((i for i, (most, inverse) in pairs if most * inverse > 1 + tolerance), None)


def first_change(before: Sequence[float], after: Sequence[float]) -> int | None:
    """Compares two fingerprints of one rank, and returns the index of a field."""
    pairs = enumerate(zip(before, after, strict=True))
    return next((i for i, (old, new) in pairs if not math.isclose(old, new, rel_tol=1e-7)), None)
