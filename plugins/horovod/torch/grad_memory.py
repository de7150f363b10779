"""Decides which gradients may be reduced in place.

A `.grad` need not own its memory. Autograd keeps any gradient of the right layout without copying
it, even a view of a buffer that the rest of backward reads, or that the program holds. And the
program may assign any tensor. So there are three kinds:

  private  No other tensor uses the memory. It is reduced in place.
  given    The program put it there, as with views of a flat buffer, and expects the result in it.
           It is reduced in place, unless it overlaps itself, another gradient or a parameter.
  other    A copy is reduced and takes its place.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from horovod.torch.grad_guard import raw_grad, set_raw_grad
from horovod.torch.streams import note_use

# Older releases of PyTorch don't tell who uses a tensor. No gradient counts as private there.
_COUNTS_USERS = hasattr(torch._C, "_storage_Use_Count") and hasattr(Tensor, "_use_count")
# A storage's users are one tensor and its Python object. A tensor's are one parameter and its own.
_LEAST_USERS = 2
_storage_handle = operator.attrgetter("_cdata")


def have_no_other_users(gradients: Sequence[Any]) -> bool:
    """Whether all of these `.grad`s are dense, and nothing else refers to their memory.

    It runs on every gradient of every step, so it has no loop in Python.
    """
    if not _COUNTS_USERS:
        return False
    try:
        storages = list(map(Tensor.untyped_storage, gradients))
    except (TypeError, RuntimeError):  # A gradient is None, or sparse.
        return False
    return (
        max(map(torch._C._storage_Use_Count, map(_storage_handle, storages))) <= _LEAST_USERS
        and max(map(Tensor._use_count, gradients)) <= _LEAST_USERS
        # PyTorch can't resize memory that it has borrowed, such as NumPy's.
        and all(map(torch.UntypedStorage.resizable, storages))
    )


def are_private(gradients: Sequence[Tensor], parameters: Iterable[Tensor]) -> bool:
    """Also looks at the layout, which autograd vouches for only in real gradients of its own."""
    return (
        have_no_other_users(gradients)
        and not any(map(Tensor.is_neg, gradients))
        and not any(map(Tensor.is_conj, gradients))
        and (
            all(map(Tensor.is_contiguous, gradients))
            or list(map(Tensor.stride, gradients)) == list(map(Tensor.stride, parameters))
        )
    )


def is_dense(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient.layout is torch.strided


def private_copy(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Has the parameter's strides, on which fused optimizers rely."""
    note_use(gradient)  # The original may be freed, and belong to another stream.
    with torch.set_grad_enabled(gradient.requires_grad):  # As after backward(create_graph=True).
        return torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)


class _Span(NamedTuple):
    device: int
    start: int
    end: int
    position: int


def _clusters(tensors: Sequence[Tensor]) -> Iterator[list[_Span]]:
    """Groups the tensors whose ranges of addresses intersect."""
    spans = []
    for position, tensor in enumerate(tensors):
        if count := tensor.numel():
            if not tensor.is_contiguous():
                count = 1 + sum(map(operator.mul, (n - 1 for n in tensor.shape), tensor.stride()))
            start = tensor.data_ptr()
            end = start + count * tensor.element_size()
            spans.append(_Span(tensor.get_device(), start, end, position))
    cluster: list[_Span] = []
    reach = (0, 0)
    for span in sorted(spans):
        if cluster and (span.device, span.start) >= reach:
            yield cluster
            cluster = []
        reach = max(reach, (span.device, span.end)) if cluster else (span.device, span.end)
        cluster.append(span)
    if cluster:
        yield cluster


def _share_bytes(cluster: list[_Span], tensors: Sequence[Tensor]) -> bool:
    members = [tensors[span.position] for span in cluster]
    if all(map(Tensor.is_contiguous, members)):
        return len(members) > 1
    # Strided tensors can interleave without touching, as the columns of a matrix do.
    first = cluster[0].start
    used = torch.zeros(max(span.end for span in cluster) - first, dtype=torch.bool, device="cpu")
    for span, tensor in zip(cluster, members, strict=True):
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        used.as_strided([*tensor.shape, size], [*strides, 1], span.start - first).fill_(True)
    return int(used.count_nonzero()) < sum(t.numel() * t.element_size() for t in members)


def find_shared_memory(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of some tensors that overlap, if any do."""
    for cluster in _clusters(tensors):
        if len(cluster) > 1 and _share_bytes(cluster, tensors):
            return [span.position for span in cluster]
    return []


def _references(tensors: list[Tensor]) -> list[int]:
    return list(map(sys.getrefcount, tensors))


@functools.cache
def _references_of_unheld_gradient() -> int:
    """It depends on the versions of Python and PyTorch."""
    parameter = torch.zeros(1, device="cpu")
    set_raw_grad(parameter, torch.zeros_like(parameter))
    return _references([raw_grad(parameter)])[0]


def _unwritable(given: dict[Tensor, Tensor], neighbours: Iterable[Tensor]) -> set[Tensor]:
    """The parameters whose gradients in `given` can't take a result without spoiling another."""
    owners, tensors = list(given), list(given.values())
    for parameter in {*neighbours, *given}:
        others = [parameter, None if parameter in given else raw_grad(parameter)]
        tensors += filter(is_dense, others)
    found = {owner for owner, tensor in given.items() if tensor.is_conj() or tensor.is_neg()}
    for cluster in _clusters(tensors):
        concerned = [owners[span.position] for span in cluster if span.position < len(owners)]
        if not concerned:
            continue
        # A lone gradient with its parameter's strides, such as channels_last, needs no search.
        if len(cluster) == 1 and given[concerned[0]].stride() == concerned[0].stride():
            continue
        if _share_bytes(cluster, tensors):
            found.update(concerned)
    return found


class GradientMemory:
    """Tells given gradients from autograd's, for one set of parameters.

    `neighbours` lists the parameters whose memory, and whose gradients' memory, must be spared.
    """

    def __init__(self, neighbours: Callable[[], Iterable[Tensor]]) -> None:
        self.found_overlaps = False
        self._neighbours = neighbours
        # By the id of the parameter, since a tensor's hash is a call of Python code.
        self._given: dict[int, tuple[Tensor, Tensor]] = {}
        self._probably_given: Tensor | None = None
        self._previous_first: Callable[[], Tensor | None] = lambda: None
        # Given gradients for which a copy stands in until give_back().
        self._replaced: dict[Tensor, Tensor] = {}

    def note_given(self, parameters: Sequence[Tensor], first: Tensor | None = None) -> None:
        """Takes the present gradients as given. Autograd has only just added to that of `first`."""
        pairs = zip(parameters, map(raw_grad, parameters), strict=True)
        self._given = {id(p): (p, g) for p, g in pairs if g is not None and is_dense(g)}
        if first is None or id(first) not in self._given:
            return
        # Autograd stores no view, and adding to an earlier gradient raises its version. A tensor
        # that passes neither test for sure is not written to while backward runs.
        gradient = raw_grad(first)
        if gradient._base is None:
            del self._given[id(first)]
            if gradient._version and (self._given or gradient is self._previous_first()):
                self._probably_given = gradient
        self._previous_first = weakref.ref(gradient)

    def exclude_overlaps(self) -> None:
        """Stops treating overlapping gradients as given."""
        given = [(p, g) for p, g in self._given.values() if raw_grad(p) is g]
        if given and not are_private([g for _, g in given], [p for p, _ in given]):
            for parameter in _unwritable(dict(given), self._neighbours()):
                del self._given[id(parameter)]
                self.found_overlaps = True

    def is_any_held(self, parameters: Sequence[Tensor]) -> bool:
        """Whether the program can reach a gradient's memory other than through `.grad`."""
        gradients = [it for it in map(raw_grad, parameters) if it is not None]
        counts, least = _references(gradients), _references_of_unheld_gradient()
        if not self._given and self._probably_given is None:
            return max(counts, default=0) > least
        # Autograd's own gradients are copied if another tensor uses their memory.
        ids = {id(self._given[id(it)][1]) for it in parameters if id(it) in self._given}
        ids.add(id(self._probably_given))
        given = [it for it in gradients if id(it) in ids]
        return (
            any(n > least + (id(it) in ids) for it, n in zip(gradients, counts, strict=True))
            or any(it._base is not None for it in given)
            or (bool(given) and not have_no_other_users(given))
        )

    def claim(self, parameter: Tensor) -> Tensor:
        """Makes the parameter's dense `.grad` safe to overwrite, and returns it."""
        gradient = raw_grad(parameter)
        _, given = self._given.get(id(parameter), (None, None))
        if gradient is given or are_private([gradient], [parameter]):
            return gradient
        if gradient._base is not None or gradient is self._probably_given:
            self._replaced[parameter] = gradient
        copy = private_copy(gradient, parameter)
        set_raw_grad(parameter, copy)
        return copy

    def give_back(self) -> None:
        """Once backward is over, moves results into the given gradients that claim() replaced."""
        replaced, self._replaced = self._replaced, {}
        self._given, self._probably_given, self.found_overlaps = {}, None, False
        unwritable = _unwritable(replaced, self._neighbours()) if replaced else set()
        for parameter, gradient in replaced.items():
            if parameter not in unwritable and is_dense(raw_grad(parameter)):
                gradient.detach().copy_(raw_grad(parameter).detach())
                set_raw_grad(parameter, gradient)


def claim_after_backward(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Makes dense `.grad`s safe to overwrite, for callers that have no hooks in backward."""
    gradients = list(map(raw_grad, parameters))
    if not gradients or are_private(gradients, parameters):
        return gradients
    pairs = list(zip(parameters, gradients, strict=True))
    # Autograd stores no view, and adding to an earlier gradient raises its version.
    given = {p: g for p, g in pairs if g._base is not None or g._version}
    writable = given.keys() - _unwritable(given, parameters)
    for parameter, gradient in pairs:
        if parameter not in writable and not are_private([gradient], [parameter]):
            set_raw_grad(parameter, private_copy(gradient, parameter))
    return list(map(raw_grad, parameters))
