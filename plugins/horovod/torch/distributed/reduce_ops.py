"""PyTorch's reductions in hvd's terms."""

from typing import Any

import torch
from torch.distributed import ReduceOp

from horovod.common import constants

OPS = {
    "SUM": constants.Sum,
    "PREMUL_SUM": constants.Sum,
    "AVG": constants.Average,
    "MIN": constants.Min,
    "MAX": constants.Max,
    "PRODUCT": constants.Product,
}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
# Reading the `name` of a pybind11 enum searches all of its members.
_OP_NAMES = {op.value: name for name, op in ReduceOp.RedOpType.__members__.items()}
_PLAIN_OPS = {value: OPS.get(name) for value, name in _OP_NAMES.items() if name != "PREMUL_SUM"}
_SUM = ReduceOp.SUM


def read_op(options: Any) -> tuple[str, float]:
    """The reduction's name and its prescale factor, from any form that ProcessGroup accepts."""
    op = ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    name = _OP_NAMES[getattr(op, "op", op).value]
    return name, float(op.__getstate__()[1]) if name == "PREMUL_SUM" else 1.0


def plain_op(options: Any) -> int | None:
    """hvd's code for a reduction that it has, and that needs no factor."""
    op = options.reduceOp
    return constants.Sum if op == _SUM else _PLAIN_OPS.get(op.op.value)


def scattered_op(options: Any) -> tuple[int, float]:
    """hvd's code and the prescale factor for a reduce_scatter."""
    name, factor = read_op(options)
    if name in BITWISE:
        raise NotImplementedError(f"reduce_scatter does not support {name}")
    return OPS[name], factor
