"""The two halves of an allreduce, on JAX arrays, at once or under jit."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from horovod.common.arrays import Collective
from horovod.common.casting import compressed
from horovod.common.compression import NoneCompressor
from horovod.common.constants import DTYPES, GATHER_SHARES, MAX_GROUP_TENSORS, REDUCE_SHARES, Adasum
from horovod.common.gradients import Reduction
from horovod.common.matching import guard_shape
from horovod.common.process_sets import ProcessSet
from horovod.common.shares.dealing import Deal, shares_of
from horovod.jax.calls import checked
from horovod.jax.collectives import FP16Compressor, allreduce
from horovod.jax.primitive import collective
from horovod.jax.sharding.plan import put_rows
from horovod.jax.step import Step

_GROUP = MAX_GROUP_TENSORS - 1  # The guard needs room too.


def _run(call: Collective, arrays: list[Any], deals: Sequence[Deal], contents: object) -> list[Any]:
    call, results = checked(call, arrays), []
    for start in range(0, len(arrays), _GROUP):
        shares = tuple(shares_of(deals[start : start + _GROUP]))
        step = Step(call, guard_shape(contents)[1], splits=shares)
        results += collective.bind(*arrays[start : start + _GROUP], step=step)[:-1]
    return results


def reduce(
    gradients: list[Any], deals: Sequence[Deal], reduction: Reduction, contents: object
) -> list[Any]:
    """Only a member's own rows of the results are defined."""
    # Adasum weighs whole tensors, and a program's own compressor may mix their elements.
    if reduction.op == Adasum or reduction.compression not in (NoneCompressor, FP16Compressor):
        named = {f"{contents}.{place}": it for place, it in enumerate(gradients)}
        reduced = allreduce(named, name="gradients", **reduction.arguments)
        return [reduced[name] for name in named]
    settings = reduction.process_set, reduction.op, *reduction.factors
    call = Collective(REDUCE_SHARES, "gradients", *settings)
    return compressed(reduction.compression, gradients, lambda it: _run(call, it, deals, contents))


def widen(part: Any, deal: Deal, member: int, dtype: Any, spare: Any = None) -> Any:
    """An operand for gather(). A `spare` array saves filling the rows that others will send."""
    fits = spare is not None and (spare.size, spare.dtype) == (math.prod(deal.shape), dtype)
    spare = spare.reshape(deal.shape) if fits else jnp.zeros(deal.shape, dtype)
    rows = deal.rows_of(member)
    return spare if rows is None else put_rows(spare, rows, jnp.asarray(part, dtype))


def gather(
    arrays: list[Any], deals: Sequence[Deal], name: str, process_set: ProcessSet, contents: object
) -> list[Any]:
    """Types that libhvd lacks, such as float8 and int4, travel as float32, which holds them all."""
    sent = [it if it.dtype.name in DTYPES else it.astype(jnp.float32) for it in arrays]
    results = _run(Collective(GATHER_SHARES, name, process_set), sent, deals, contents)
    return [result.astype(array.dtype) for result, array in zip(results, arrays, strict=True)]
