"""The distributed optimizer and Gluon trainer, and the broadcast of parameters."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from horovod.common.casting import compressed
from horovod.common.compression import NoneCompressor
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.gradients import Reduction, Weight
from horovod.common.guards.guard import Guard
from horovod.common.guards.parameters import Parameters
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.mxnet.mpi_ops import broadcast_, grouped_allreduce_
from horovod.mxnet.names import parameter_keys, without_numbers


def _zeros(shape: tuple[int, ...]) -> Any:
    with mx.np_shape(True):  # Otherwise a size of 0 means "unknown".
        return mx.nd.empty(shape)


def _watch(find: Callable[[], Guard], weights: Sequence[Any], reduced: list[Any]) -> list[Any]:
    find().step(Parameters(lambda place: weights[place].array.asnumpy()))
    return reduced


def _reduce_in_place(
    reduction: Reduction,
    gradients: Sequence[Any],
    weights: Sequence[Weight],
    keys: Sequence[object],
    name: str,
) -> None:
    def allreduce(tensors: list[Any], compression: Any, **settings: Any) -> list[Any]:
        return compressed(compression, tensors, lambda some: grouped_allreduce_(some, **settings))

    results = reduction.reduce(
        gradients, weights, allreduce, _zeros, name=name, keys=keys, watch=_watch
    )
    for gradient, result in zip(gradients, results, strict=True):
        if result is not gradient:
            result.copyto(gradient)


_OWN_ATTRIBUTES = {
    *("_optimizer", "_reduction", "_keys", "_key_of", "_reduce"),
    *("update", "update_multi_precision"),
}


def _is_from_subclass(cls: type, name: str) -> bool:
    return any(
        name in vars(each) for each in cls.__mro__[: cls.__mro__.index(DistributedOptimizer)]
    )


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
        for name, value in ("_optimizer", optimizer), ("_reduction", reduction), ("_keys", {}):
            object.__setattr__(self, name, value)

    def __getattribute__(self, name: str) -> Any:
        """With __getattr__(), the base class's methods would hide the wrapped optimizer's own."""
        is_special = name.startswith("__") and name != "__dict__"
        if is_special or name in _OWN_ATTRIBUTES or _is_from_subclass(type(self), name):
            return object.__getattribute__(self, name)
        return getattr(self._optimizer, name)

    def __delattr__(self, name: str) -> None:
        delattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __reduce__(self) -> Any:
        """Saved states hold the plain optimizer."""
        return copy.copy, (self._optimizer,)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._reduce(index, weight, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._reduce(index, weight, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def _reduce(self, index: Any, weight: Any, grad: Any) -> None:
        is_list = isinstance(grad, (list, tuple))
        indices, arrays, gradients = (
            (index, weight, grad) if is_list else ([index], [weight], [grad])
        )
        names = [str(self.idx2name.get(each, each)) for each in indices]
        weights = [Weight(name, it.shape, it) for name, it in zip(names, arrays, strict=True)]
        keys = [self._key_of(each) for each in indices]
        first = keys[0] if isinstance(indices[0], str) else indices[0]
        _reduce_in_place(self._reduction, gradients, weights, keys, f"gradients.{first}")

    def _key_of(self, index: Any) -> object:
        """Gluon's trainer numbers the parameters by sorted name, where dense10 precedes dense9."""
        if index not in self.param_dict:
            name = index if isinstance(index, str) else self.idx2name.get(index, "")
            return without_numbers(name)
        name = self.param_dict[index].name
        if name not in self._keys:
            self._keys.update(parameter_keys({x.name: x for x in self.param_dict.values()}))
        return self._keys[name]


_set_states = mx.optimizer.Updater.set_states


def _set_states_and_stay_distributed(updater: Any, states: bytes) -> None:
    """Saved states hold a plain optimizer, which would replace the wrapper and not reduce."""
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
        by_name = params if hasattr(params, "items") else None
        if by_name is not None:  # Saved states number the parameters in this order.
            params = [parameter for _, parameter in sorted(by_name.items())]
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        # The order of the reduction, which unlike that of the names is the same on all ranks.
        if by_name is None:
            self._keyed = [((without_numbers(x.name), i, i), x) for i, x in enumerate(params)]
        else:
            pairs = sorted((key, name) for name, key in parameter_keys(by_name).items())
            self._keyed = [(key, by_name[name]) for key, name in pairs]
        self._reduction = Reduction(
            compression,
            predivide=gradient_predivide_factor,
            groups=num_groups or None,
            process_set=process_set,
        )

    def _allreduce_grads(self) -> None:
        trained = [(key, x) for key, x in self._keyed if x.grad_req != "null"]
        pairs = [(key, gradient) for key, x in trained for gradient in x.list_grad()]
        weights = [Weight(x.name, it.shape, it) for _, x in trained for it in x._data]
        keys, gradients = [key for key, _ in pairs], [gradient for _, gradient in pairs]
        _reduce_in_place(self._reduction, gradients, weights, keys, "gradients")


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Takes a dict of arrays or of Gluon parameters. Deferred ones are sent once initialized."""
    if not hasattr(params, "items"):
        raise ValueError(f"params must be a dict or a ParameterDict, not {type(params).__name__}")
    names = {key: name for name, key in parameter_keys(params).items()}
    arrays = {key: _array_of(params[name]) for key, name in names.items()}
    # The root may have loaded a checkpoint, and so know shapes that the others still defer.
    own_shapes = {key: array.shape for key, array in arrays.items() if array is not None}
    root_names, root_shapes = broadcast_object((names, own_shapes), root_rank, "parameters")
    _check_same_parameters(names, root_names, root_rank)
    if missing := sorted(names[key] for key in own_shapes.keys() - root_shapes.keys()):
        raise ValueError(f"rank {root_rank} can't send {missing}: it has not initialized them")
    for key in sorted(names):
        # All ranks use the root's name, as their own may be numbered differently.
        parameter, name = params[names[key]], f"{prefix or ''}{root_names[key]}"
        if key in own_shapes:
            broadcast_(arrays[key], root_rank, name)
        elif key in root_shapes:
            blank = mx.nd.zeros(root_shapes[key], dtype=parameter.dtype)
            parameter.set_data(broadcast_(blank, root_rank, name))
        else:
            _broadcast_when_initialized(parameter, root_rank, name)


def _check_same_parameters(names: dict[Any, str], root_names: dict[Any, str], root: int) -> None:
    unmatched = sorted((names | root_names)[key] for key in names.keys() ^ root_names.keys())
    for rank, theirs in enumerate(allgather_object(unmatched, "parameters")):
        if theirs:
            raise HorovodMismatchError(
                f"the parameters of rank {rank} are not those of rank {root}: see {theirs[:8]}"
            )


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
