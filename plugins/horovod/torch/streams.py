"""What the adapter needs of PyTorch's CUDA streams."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from horovod.torch.compiler import never_compiled


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """On a new thread, torch.cuda.stream() alone would end by creating a context on GPU 0."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def note_use(tensor: Tensor, stream: torch.cuda.Stream | None = None) -> None:
    """Keeps the tensor's memory, once freed, from reuse until `stream` has caught up.

    The caching allocator by itself minds only the stream on which it allocated the memory.
    `stream` defaults to the current one.
    """
    if tensor.is_cuda:
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            _plain(part).record_stream(stream or torch.cuda.current_stream(tensor.device))


def _plain(tensor: Tensor) -> Tensor:
    """On a lazily conjugated or negated view, record_stream() marks a copy and spoils the heap."""
    if tensor.is_conj():
        tensor = tensor.detach().conj()
    return torch._neg_view(tensor.detach()) if tensor.is_neg() else tensor


@never_compiled
def refuse_capture(what: str, advice: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError(
            f"{what} can't be captured in a CUDA graph, because a replay would leave out the "
            f"other ranks. {advice}"
        )
