"""The distributed optimizer and Gluon trainer, and the broadcast of parameters."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import mxnet as mx

from horovod.common.casting import compressed
from horovod.common.compression import NoneCompressor
from horovod.common.gradients import Reduction
from horovod.common.objects import broadcast_object
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.mxnet.mpi_ops import broadcast_, grouped_allreduce_


def _reduce_in_place(reduction: Reduction, gradients: Sequence[Any], name: str) -> None:
    def allreduce(tensors: list[Any], compression: Any, **settings: Any) -> list[Any]:
        return compressed(compression, tensors, lambda some: grouped_allreduce_(some, **settings))

    results = reduction.reduce(gradients, gradients, allreduce, mx.nd.zeros, name=name)
    for gradient, result in zip(gradients, results, strict=True):
        if result is not gradient:
            result.copyto(gradient)


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Averages each gradient before the wrapped optimizer uses it. For the Module API."""

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        reduction = Reduction(
            predivide=gradient_predivide_factor, groups=num_groups or None, process_set=process_set
        )
        self.__dict__.update(_optimizer=optimizer, _reduction=reduction)

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":  # While being unpickled.
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __reduce__(self) -> Any:
        """Saved states hold the plain optimizer."""
        return copy.copy, (self._optimizer,)

    def create_state(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._reduce(index, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._reduce(index, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def _reduce(self, index: Any, grad: Any) -> None:
        first, gradients = (index[0], grad) if isinstance(grad, (list, tuple)) else (index, [grad])
        _reduce_in_place(self._reduction, gradients, f"gradients.{first}")


_set_states = mx.optimizer.Updater.set_states


def _set_states_and_stay_distributed(updater: Any, states: bytes) -> None:
    """Loading states installs the plain optimizer that they hold, which would not reduce."""
    wrapper = updater.optimizer
    _set_states(updater, states)
    if isinstance(wrapper, DistributedOptimizer) and updater.optimizer is not wrapper:
        object.__setattr__(wrapper, "_optimizer", updater.optimizer)
        updater.optimizer = wrapper


mx.optimizer.Updater.set_states = _set_states_and_stay_distributed


class DistributedTrainer(mx.gluon.Trainer):
    """A Gluon trainer that averages the gradients over the ranks, in place of a key-value store."""

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        compression: Any = NoneCompressor,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn("DistributedTrainer reduces by itself: unwrapping", stacklevel=2)
            optimizer = optimizer._optimizer
        if hasattr(params, "items"):  # The ranks must list them in one order.
            params = [parameter for _, parameter in sorted(params.items())]
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        self._reduction = Reduction(
            compression,
            predivide=gradient_predivide_factor,
            groups=num_groups or None,
            process_set=process_set,
        )

    def _allreduce_grads(self) -> None:
        trained = [parameter for parameter in self._params if parameter.grad_req != "null"]
        gradients = [x for each in trained for x in each.list_grad()]
        _reduce_in_place(self._reduction, gradients, "gradients")


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Takes a dict of arrays or of Gluon parameters. Deferred ones are sent once initialized."""
    if not hasattr(params, "items"):
        raise ValueError(f"params must be a dict or a ParameterDict, not {type(params).__name__}")
    arrays = {key: _array_of(parameter) for key, parameter in params.items()}
    # The root may have loaded a checkpoint, and so know shapes that the others still defer.
    own_shapes = {key: array.shape for key, array in arrays.items() if array is not None}
    root_shapes = broadcast_object(own_shapes, root_rank)
    if missing := sorted(own_shapes.keys() - root_shapes.keys()):
        raise ValueError(f"rank {root_rank} can't send {missing}: it has not initialized them")
    for key, parameter in sorted(params.items()):
        name = f"{prefix or ''}{key}"
        if key in own_shapes:
            broadcast_(arrays[key], root_rank, name)
        elif key in root_shapes:
            blank = mx.nd.zeros(root_shapes[key], dtype=parameter.dtype)
            parameter.set_data(broadcast_(blank, root_rank, name))
        else:
            _broadcast_when_initialized(parameter, root_rank, name)


def _array_of(parameter: Any) -> Any:
    try:
        return parameter.data() if isinstance(parameter, mx.gluon.Parameter) else parameter
    except mx.gluon.parameter.DeferredInitializationError:
        return None


def _broadcast_when_initialized(parameter: Any, root_rank: int, name: str) -> None:
    initialize = parameter._init_impl

    def initialize_and_broadcast(*args: Any, **kwargs: Any) -> None:
        parameter._init_impl = initialize
        initialize(*args, **kwargs)
        broadcast_(parameter.data(), root_rank, name)

    parameter._init_impl = initialize_and_broadcast
