"""PyTorch's tensors on their way into and out of libhvd."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from horovod.common._native import Op
from horovod.common.constants import ALLGATHER, CPU, Average, Sum
from horovod.common.process_sets import ProcessSet
from horovod.common.runtime import runtime
from horovod.common.tensors import View, describe, dtype_code
from horovod.common.util import release

_DLPACK_LACKS_BOOL = release(torch.__version__) < (2, 2)


def name_of(dtype: torch.dtype) -> str:
    """Such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


@describe.register(Tensor)
def _describe(tensor: Tensor) -> View:
    """The fallback for PyTorch before 2.10. It also says why DLPack has refused a tensor."""
    if tensor.layout != torch.strided:
        raise ValueError("this collective needs a dense tensor: see sparse_allreduce_async()")
    dtype = dtype_code(name_of(tensor.dtype))
    device, stream = CPU, 0
    if tensor.is_cuda:
        device = tensor.get_device()
        stream = torch.cuda.current_stream(device).cuda_stream
    elif not tensor.is_cpu:
        raise ValueError(f"tensors must be on the CPU or a CUDA device, not on {tensor.device}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            "can't work in place on a lazily conjugated or negated view: "
            "use its resolve_conj() or resolve_neg()"
        )
    address = tensor.data_ptr()
    if address == 0 and tensor.numel() > 0:
        raise ValueError(f"this {type(tensor).__name__} has no memory of its own")
    return View(address, tensor.shape, tensor.stride(), dtype, device, stream)


def resolved(tensor: Tensor) -> Tensor:
    """The tensor, with any lazy conjugation or negation carried out."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def result(op: Op, index: int = 0) -> Tensor:
    """A result that libhvd allocated. On a GPU it moves into the caching allocator's memory."""
    if _DLPACK_LACKS_BOOL and (as_bytes := op.bools_as_bytes(index)):
        tensor = torch.from_dlpack(as_bytes).view(torch.bool)
    else:
        tensor = torch.from_dlpack(op.output(index))
    return tensor if tensor.is_cpu else tensor.clone()


def results(op: Op, count: int) -> tuple[Tensor, ...]:
    return tuple(result(op, index) for index in range(count))


def read_splits(splits: Tensor | Iterable[int] | None) -> list[int] | None:
    if splits is None:
        return None
    tensor = splits if isinstance(splits, Tensor) else torch.as_tensor(splits, device="cpu")
    if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"splits must be a list or a 1-D tensor of integers, not {splits!r}")
    return tensor.tolist()


def start_sparse_allreduce(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet
) -> Callable[[], Tensor]:
    if not tensor.is_sparse:
        raise ValueError("sparse_allreduce_async() needs a sparse COO tensor")
    if op not in (Average, Sum):
        raise NotImplementedError("sparse tensors can be reduced only with Average or Sum")
    parts = [tensor._indices().t(), resolved(tensor._values())]
    gathering = runtime.session.submit(ALLGATHER, parts, None, name, process_set.process_set_id)
    shape, divisor = tensor.shape, len(process_set.ranks)

    def finish() -> Tensor:
        gathering.wait()
        indices, values = results(gathering, 2)
        if op == Average:
            exact = values.is_floating_point() or values.is_complex()
            values = values.div(divisor, rounding_mode=None if exact else "trunc")
        else:
            values = values.clone()  # `+=` resizes the parts, which libhvd's memory does not allow.
        indices = indices.t().clone(memory_format=torch.contiguous_format)
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)

    return finish
