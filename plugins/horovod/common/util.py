"""Horovod's helpers for other libraries, and argument handling that the adapters share."""

import importlib
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from horovod.common import basics, check_build
from horovod.common.constants import Average, Sum
from horovod.common.exceptions import HorovodMismatchError

T = TypeVar("T")


def release(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_framework(module: str, package: str, oldest: tuple[int, int]) -> None:
    """Raises an ImportError that says what to install, unless the framework is usable."""
    advice = f"pip install '{package}>={oldest[0]}.{oldest[1]}'"
    try:
        version = importlib.import_module(module).__version__
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(f"{module} is not installed: {advice}", name=module) from None
    if release(version) < oldest:
        raise ImportError(f"{module} {version} is too old for hvd: {advice}")


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether horovod.torch, horovod.tensorflow or the like would import."""
    return check_build.is_usable(ext_base_name)


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether that framework sees a GPU that hvd can use."""
    return basics.cuda_built() and check_build.sees_gpu(ext_base_name)


def mpi_built(verbose: bool = False) -> bool:
    return basics.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    return basics.gloo_built()


def nccl_built(verbose: bool = False) -> int:
    return basics.nccl_built()


def resolve_op(op: int | None, average: bool | None) -> int:
    """Folds the deprecated `average` argument into `op`. Call it from the public function."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("op supersedes average: give only one of them")
    warnings.warn(
        "average is deprecated: use op=hvd.Average or op=hvd.Sum", DeprecationWarning, stacklevel=3
    )
    return Average if average else Sum


def check_reducescatter_op(op: int) -> None:
    if op not in (Average, Sum):
        raise HorovodMismatchError(f"reducescatter supports only Average and Sum, not op {op}")


def predivide_factors(factor: float, op: int) -> tuple[float, float]:
    """The prescale and postscale factors for an optimizer's `gradient_predivide_factor`."""
    if factor != 1.0 and op != Average:
        raise ValueError("gradient_predivide_factor works only with op=Average")
    if not factor > 0:
        raise ValueError(f"gradient_predivide_factor must be positive, not {factor}")
    return 1.0 / factor, factor


def resolve_groups(num_groups: int, groups: Any) -> Any:
    """Folds the deprecated `num_groups` into `groups`: None, a count, or a list of lists."""
    if num_groups != 0:
        warnings.warn("num_groups is deprecated: use groups", DeprecationWarning, stacklevel=3)
        if groups is None:
            groups = num_groups
    if groups is None or (isinstance(groups, int) and groups > 0):
        return groups
    lists = (list, tuple)
    if isinstance(groups, lists) and all(isinstance(group, lists) for group in groups):
        return groups
    raise ValueError("groups must be a positive integer or a list of lists of parameters")


def split_list(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """At most `count` contiguous parts whose lengths differ by at most one."""
    length, longer = divmod(len(items), count)
    starts = [i * length + min(i, longer) for i in range(min(count, len(items)) + 1)]
    return [items[start:end] for start, end in itertools.pairwise(starts)]


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank & (num_rank - 1) == 0


def and_more(items: Sequence[object], most: int) -> str:
    """Such as "a, b and 3 more"."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest
