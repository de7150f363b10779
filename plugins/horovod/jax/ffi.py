"""The route through XLA's foreign function interface (FFI): arrays stay on their device."""

import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib import xla_client

from horovod.common import _native
from horovod.common.constants import ALLREDUCE, BROADCAST
from horovod.common.process_sets import global_process_set
from horovod.common.runtime import env_flag
from horovod.common.tensors import OLDEST_COMPUTE_CAPABILITY
from horovod.jax.library import library
from horovod.jax.step import ON_SHARES, Step


def _register_handlers() -> dict[str, str]:
    """Returns the name of the handler for each platform that has one."""
    if env_flag("HVD_JAX_THROUGH_HOST") or jax.__version_info__ < (0, 7):
        return {}
    # Not jax.ffi.register_ffi_target(), which waits for a back end to start. If XLA then refused
    # the handler's version, that back end would fail.
    register_now = xla_client._xla.register_custom_call_target
    try:
        register_now("hvd_on_cpu", jax.ffi.pycapsule(library.hvd_jax_on_cpu), "cpu", 1)
    except RuntimeError:  # The CUDA plugin has jaxlib's version, so it would refuse too.
        return {}
    if not _native.cuda_built():
        return {"cpu": "hvd_on_cpu"}
    jax.ffi.register_ffi_target("hvd_on_cuda", jax.ffi.pycapsule(library.hvd_jax_on_cuda), "CUDA")
    return {"cpu": "hvd_on_cpu", "cuda": "hvd_on_cuda"}


targets = _register_handlers()


@functools.cache
def _cuda_devices() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:  # JAX has no such back end.
        return []


def _obstacle_on_gpus() -> str | None:
    if "cuda" not in targets:
        return "hvd has no CUDA library" if targets else "this jaxlib's FFI does not suit hvd"
    for device in _cuda_devices():
        if tuple(map(int, device.compute_capability.split("."))) < OLDEST_COMPUTE_CAPABILITY:
            return "a GPU's compute capability is below 7.5"
    return None


@functools.cache
def _say_once(obstacle: str) -> None:
    if not env_flag("HVD_JAX_THROUGH_HOST"):
        print(f"hvd: JAX's GPU arrays pass through host memory, since {obstacle}", file=sys.stderr)


def serves(platform: str) -> bool:
    if platform == "cuda" and (obstacle := _obstacle_on_gpus()):
        _say_once(obstacle)
        return False
    return platform in targets


@functools.cache
def gpus() -> list[Any]:
    """The devices on which the CUDA handler can run."""
    return _cuda_devices() if _cuda_devices() and serves("cuda") else []


def _never_called() -> None:
    pass


def lower(
    platform: str, context: Any, token: Any, operands: Sequence[Any], step: Step
) -> tuple[Any, list[Any]]:
    """Emits a handler's call that runs after `token`. Returns the next token and the results."""
    call = step.call
    if platform == "cpu":
        # JAX runs a CPU function in the background unless it has a callback. The program could then
        # remove a process set or exit ahead of its collectives, and one error would fail all the
        # calls that follow. On a GPU the calling thread runs the handlers anyway.
        context.module_context.add_host_callback(_never_called)
    # Where nothing else needs a tensor, as with gradients, its result takes no further memory.
    keeps_shapes = call.kind in (ALLREDUCE, BROADCAST, *ON_SHARES)
    in_place = range(1, len(context.avals_out)) if keeps_shapes else ()
    rule = jax.ffi.ffi_lowering(
        targets[platform], has_side_effect=True, operand_output_aliases={i: i for i in in_place}
    )
    with_tokens = context.replace(
        avals_in=[jax.core.abstract_token, *context.avals_in],
        avals_out=[jax.core.abstract_token, *context.avals_out],
    )
    token, *results = rule(
        with_tokens,
        token,
        *operands,
        kind=np.int32(call.kind),
        name=call.name or "",
        ranks="" if call.process_set is global_process_set else json.dumps(call.process_set.ranks),
        reduce_op=np.int32(call.op),
        prescale=np.float64(call.prescale),
        postscale=np.float64(call.postscale),
        root_rank=np.int32(call.root_rank),
        guard=np.int64(step.guard),
        splits=mlir.ir.DenseI64ArrayAttr.get(list(step.splits)),
    )
    return token, results
