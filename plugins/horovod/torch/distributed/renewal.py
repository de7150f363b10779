"""Carries torch.distributed and DDP over to an elastic job's next generation."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel, distributed

from horovod.common import basics, elastic
from horovod.common.runtime import env_flag
from horovod.torch.distributed.group import BACKEND, ProcessGroupHvd

_wrappers: "weakref.WeakSet[Any]" = weakref.WeakSet()
# What DDP's constructor calls to compare the ranks' models, and to make them equal.
_COLLECTIVES = ("_verify_param_shape_across_processes", "_sync_module_states")


def _default_group() -> ProcessGroupHvd | None:
    group = dist.group.WORLD if dist.is_initialized() else None
    return group if isinstance(group, ProcessGroupHvd) else None


@contextlib.contextmanager
def _without_peers() -> Iterator[None]:
    originals = {name: getattr(distributed, name) for name in _COLLECTIVES}
    vars(distributed).update(dict.fromkeys(_COLLECTIVES, lambda *_, **__: None))
    try:
        yield
    finally:
        vars(distributed).update(originals)


def follow_wrappers() -> None:
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def construct_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        # A newcomer runs the lines before the elastic function alone, and sync() then fills it.
        is_alone = env_flag(elastic.NEWCOMER) and _default_group() is not None
        with _without_peers() if is_alone else contextlib.nullcontext():
            construct(self, *args, **kwargs)
        _wrappers.add(self)

    DistributedDataParallel.__init__ = construct_and_note


def _rebuild(wrapper: Any, attributes: dict[str, Any]) -> None:
    """As if it were unpickled: it gets the default group, and a reducer like a newcomer's."""
    hooks, attributes["_comm_hooks"] = attributes["_comm_hooks"], []
    # With static_graph, the first backward of a new reducer must start its reductions itself.
    attributes["_static_graph_delay_allreduce_enqueued"] = False
    wrapper.__setstate__(attributes)
    for hook, hook_state in hooks:
        wrapper.register_comm_hook(hook_state, hook)


def _refuse(*_: Any) -> None:
    raise ValueError(
        "this DistributedDataParallel is from before the job's last reset: make it anew each time "
        "that the elastic function starts"
    )


class Renewal:
    """For one call of an elastic function. A default group from before the call is made anew."""

    def __init__(self) -> None:
        group = _default_group()
        self._timeout = group and group.first_timeout

    def reset(self) -> None:
        old, renewed = _default_group(), {}
        for wrapper in [it for it in _wrappers if isinstance(it.process_group, ProcessGroupHvd)]:
            if self._timeout and wrapper.process_group is old:
                renewed[wrapper] = wrapper.__getstate__()
            else:  # Without its hooks it would train alone.
                wrapper.register_forward_pre_hook(_refuse)
                _wrappers.discard(wrapper)
            # They would go on with the backward pass that has failed.
            wrapper.reducer._remove_autograd_hooks()
        elastic.restart()
        if self._timeout:
            self.drop_outdated_group()
            place = {"rank": basics.rank(), "world_size": basics.size()}
            dist.init_process_group(BACKEND, store=dist.HashStore(), timeout=self._timeout, **place)
            for wrapper, attributes in renewed.items():
                _rebuild(wrapper, attributes)

    def drop_outdated_group(self) -> None:
        """A function that makes its own group gets this only after the reset callbacks have run."""
        if (group := _default_group()) and group.is_outdated:
            dist.destroy_process_group()
