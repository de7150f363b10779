"""What sharding does differently on TensorFlow, PyTorch and JAX."""

import contextlib
import importlib
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops
from keras.src.backend.common.stateless_scope import in_stateless_scope

from horovod._keras.versions import adapter, view_variables
from horovod.common.process_sets import ProcessSet
from horovod.common.runtime import is_elastic

_BACKEND = keras.backend.backend()
_hvd = adapter(keras)
_tf: Any = importlib.import_module("tensorflow") if _BACKEND == "tensorflow" else None
_jax: Any = importlib.import_module("jax") if _BACKEND == "jax" else None

reducescatter = _hvd.reducescatter if _BACKEND == "jax" else _hvd.grouped_reducescatter
allgather = _hvd.allgather if _BACKEND == "jax" else _hvd.grouped_allgather


def allgather_rows(row: Any, lengths: list[int], name: str, process_set: ProcessSet) -> list[Any]:
    """Returns each member's vector. They have these lengths."""
    if _BACKEND != "jax":
        (joined,) = allgather([row], name=name, process_set=process_set)
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [joined[start:end] for start, end in bounds]
    # Under jit, an allgather takes only equal lengths.
    rows = []
    for member, (root, length) in enumerate(zip(process_set.ranks, lengths, strict=True)):
        sent = row if member == process_set.rank() else ops.zeros((length,), row.dtype)
        rows.append(_hvd.broadcast(sent, root, name=f"{name}.{member}", process_set=process_set))
    return rows


def uncompiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile() would break its graph at each collective, and trace the step many times."""
    if _BACKEND == "torch":
        method = importlib.import_module("torch").compiler.disable(method)
    return method


def outside_graphs() -> AbstractContextManager[Any]:
    """For making variables, as an optimizer may be built while a tf.function is traced."""
    return _tf.init_scope() if _tf else contextlib.nullcontext()


def after(tensors: Sequence[Any]) -> AbstractContextManager[Any]:
    """A TensorFlow graph would otherwise run the block's collectives as soon as it could."""
    return _tf.control_dependencies(tensors) if _tf else contextlib.nullcontext()


def checked(check: Callable[[], None]) -> AbstractContextManager[Any]:
    """Calls `check`, and has a graph of an elastic job call it before each run of the block.

    JAX needs no more, as it forgets its compiled functions at a reset.
    """
    check()
    if not _tf or _tf.executing_eagerly() or not is_elastic():
        return contextlib.nullcontext()

    def passes() -> bool:
        check()
        return True

    return after([_hvd.kernels.read_when_run(passes)])


def in_last_pass(optimizer: Any, update: Callable[[], None]) -> None:
    """Keras on JAX updates in every pass of a step, and discards all but the last result."""
    steps = optimizer.gradient_accumulation_steps
    if _BACKEND != "jax" or not steps:
        return update()
    variables = [*optimizer._trainable_variables, *optimizer.variables]
    before = [it.value for it in variables]

    def updated() -> list[Any]:
        with keras.StatelessScope(list(zip(variables, before, strict=True))):
            update()
            return [it.value for it in variables]

    is_last = ops.equal((optimizer._iterations + 1) % steps, 0)
    for variable, value in zip(variables, ops.cond(is_last, updated, lambda: before), strict=True):
        variable.assign(value)


def is_spread_over_devices() -> bool:
    return bool(keras.distribution.distribution() or (_tf and _tf.distribute.has_strategy()))


def detached(value: Any) -> Any:
    """A dense tensor, also of a variable or of IndexedSlices."""
    return ops.stop_gradient((_tf or ops).convert_to_tensor(value))


def are_initialized(variables: Sequence[Any]) -> bool:
    """Not while a tf.function makes them. It is traced again, before it runs, once they are."""
    with outside_graphs():
        return not _tf or all(getattr(it, "_value", it).is_initialized() for it in variables)


def present_values(variables: Sequence[Any]) -> tuple[list[Any] | None, bool]:
    """Returns the values, if there are any, and whether they are certainly those of this step.

    A trace on JAX can't see the values that it will be given, which usually are the variables' own.
    """
    if not in_stateless_scope():
        with outside_graphs():
            return view_variables(variables), True
    values, are_certain = [it.value for it in variables], True
    if _jax and any(isinstance(it, _jax.core.Tracer) for it in values):
        values, are_certain = [it._value for it in variables], False
        if any(it is None or isinstance(it, _jax.core.Tracer) or it.is_deleted() for it in values):
            return None, False
    return [*map(ops.convert_to_numpy, values)], are_certain


def for_guard(variable: Any) -> Any:
    """For an optimizer's own variable. PyTorch's guard skips tensors that need no gradient."""
    if _BACKEND != "torch":
        return variable
    value = variable.value.detach().float().requires_grad_()
    return types.SimpleNamespace(path=variable.path, shape=variable.shape, _value=value)


def in_shape_of(variable: Any, gradient: Any) -> Any:
    """Checks the shape, which padding would hide, and which a graph may not know yet."""
    if _tf:
        return _tf.ensure_shape(gradient, variable.shape)
    if shape_of(gradient) != shape_of(variable):
        raise ValueError(f"the gradient of {variable.path} has the shape {shape_of(gradient)}")
    return gradient


def dtype_of(variable: Any) -> str:
    return str(keras.backend.standardize_dtype(variable.dtype))


def shape_of(variable: Any) -> tuple[int, ...]:
    return tuple(variable.shape)


def replace(variable: Any, array: Any) -> None:
    """Like assign(), but the shape may change. `array` is not to be used again."""
    with outside_graphs():
        value = ops.convert_to_tensor(array, variable.dtype)
        if shape_of(variable) == array.shape:
            variable.assign(value)
        else:
            variable._shape, variable._ndim = array.shape, array.ndim
            variable._initialize(value)


def stand_in(original: Any, shape: tuple[int, ...]) -> Any:
    """A variable that takes memory only within holding()."""
    dtype = dtype_of(original)
    variable = keras.Variable("zeros", (0,), dtype, trainable=False, name="share")
    variable._shape, variable._ndim = shape, len(shape)
    if _tf:
        empty = _tf.zeros([0] * len(shape), dtype)
        variable._value = _tf.Variable(empty, trainable=False, shape=[None] * len(shape))
    return variable


@contextlib.contextmanager
def holding(stand_ins: Sequence[Any], values: Sequence[Any]) -> Iterator[None]:
    for variable, value in zip(stand_ins, values, strict=True):
        if _tf:
            variable.value.assign(value)
            continue
        variable._value = ops.copy(value)  # PyTorch's optimizers work in place.
        if in_stateless_scope():
            variable.assign(variable._value)
    try:
        yield
    finally:
        for variable in stand_ins:
            if _tf:
                variable.value.assign(_tf.zeros([0] * variable.ndim, variable.dtype))
            else:
                variable._value = None
