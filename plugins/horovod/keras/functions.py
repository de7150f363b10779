"""The optimizer wrappers, the loading of models, and collectives on values."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from horovod._keras.optimizers import distribute, shares_of
from horovod._keras.versions import (
    adapter,
    default_keras,
    is_keras_2,
    keras_for_file,
    listed_variables,
    read_variables,
)
from horovod.common.compression import NoneCompressor
from horovod.common.constants import Average
from horovod.common.gradients import Reduction, list_layers
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.util import resolve_groups, resolve_op

__all__ = [
    *("Compression", "DistributedOptimizer", "PartialDistributedOptimizer", "load_model"),
    *("allgather", "allreduce", "broadcast", "broadcast_global_variables", "reducescatter"),
    "gathered_state",
]

_hvd = adapter(default_keras())
Compression = _hvd.Compression


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    sharded: bool = False,
) -> Any:
    """A distributed optimizer that does not reduce the gradients of `local_layers`."""
    reduction = Reduction(
        compression, op, gradient_predivide_factor, resolve_groups(0, groups), process_set,
        sparse_as_dense, scale_local_gradients,
    )  # fmt: skip
    for layer in list_layers(local_layers):
        if not layer.built:
            raise ValueError(f"the local layer {layer.name} has no weights: build the model first")
        for variable in layer.trainable_weights:
            reduction.add_local(variable)
    return distribute(
        optimizer, reduction, backward_passes_per_step, average_aggregated_gradients, sharded
    )


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
    **options: Any,
) -> Any:
    """Returns an optimizer like this one that applies gradients reduced over the ranks.

    `options` are the further arguments of PartialDistributedOptimizer().
    """
    return PartialDistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense,
        gradient_predivide_factor, op, groups=resolve_groups(num_groups, groups), **options,
    )  # fmt: skip


@contextlib.contextmanager
def gathered_state(optimizer: Any) -> Iterator[list[Any]]:
    """A collective. Within it, any rank can save a model with its sharded optimizer's whole state.

    It gives the values of the plain optimizer's variables, which set_weights() takes at any size.
    """
    if not (shares := shares_of(optimizer)):
        yield read_variables(listed_variables(optimizer))
        return
    from horovod._keras.sharded.saving import whole_arrays

    shares.gather()
    try:
        yield whole_arrays(optimizer) or []
    finally:
        shares.forget_whole()


def load_model(
    filepath: Any,
    custom_optimizers: Sequence[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = NoneCompressor,
    legacy_opts: bool = False,
    sharded: bool = False,
) -> Any:
    """Loads a saved model, and makes its optimizer distributed, with the state that it had."""
    objects = {cls.__name__: cls for cls in custom_optimizers or ()} | (custom_objects or {})
    if _hvd.__name__ == "horovod.tensorflow":
        objects.setdefault("SyncBatchNormalization", _hvd.SyncBatchNormalization)
    model = keras_for_file(filepath).models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        if getattr(model.optimizer, "_trainable_variables", None) == [] != model.trainable_weights:
            _reload_optimizer(model, filepath)
        model.optimizer = distribute(model.optimizer, Reduction(compression), sharded=sharded)
        if _hvd.__name__ == "horovod.tensorflow":
            model.jit_compile = False
    return model


def _reload_optimizer(model: Any, filepath: Any) -> None:
    """Keras 3 builds an .h5 file's optimizer for no variables. This builds it for the model's."""
    import h5py
    from keras.src.legacy.saving.legacy_h5_format import load_optimizer_weights_from_hdf5_group

    model.optimizer = type(model.optimizer).from_config(model.optimizer.get_config())
    model.optimizer.build(model.trainable_variables)
    with h5py.File(filepath) as file:
        model.optimizer.set_weights(load_optimizer_weights_from_hdf5_group(file))


def _tensor(value: Any) -> Any:
    keras = default_keras()
    return value if is_keras_2(keras) else keras.ops.convert_to_tensor(value)


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = NoneCompressor,
) -> Any:
    """Takes a number, array or tensor and returns a tensor, as do the other collectives."""
    return _hvd.allreduce(
        _tensor(value),
        name=name,
        op=resolve_op(op, average),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=compression,
    )


def allgather(value: Any, name: str | None = None) -> Any:
    return _hvd.allgather(_tensor(value), name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return _hvd.broadcast(_tensor(value), root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    return _hvd.reducescatter(_tensor(value), name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """Only for Keras 2 in a v1 graph: nowhere else are there global variables."""
    keras = default_keras()
    if not is_keras_2(keras):
        raise RuntimeError("Keras 3 has no global variables: use BroadcastGlobalVariablesCallback")
    operation = _hvd.broadcast_global_variables(root_rank)
    keras.src.backend.get_session().run(operation)
