"""An optimizer's parameters, and the names by which the ranks know them."""

import weakref
from typing import Any

import torch
from torch import Tensor

from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.runtime import runtime


class Roster:
    """Follows the optimizer's groups, which the program may change in any way at any time."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        given_names: dict[Tensor, str],
        process_set: ProcessSet,
    ) -> None:
        # Hooks on the parameters hold this object, and must not keep the optimizer alive.
        self._optimizer = weakref.proxy(optimizer)
        self._given_names = given_names
        self._group_ids: list[list[int]] = []
        self._process_set, self._is_member = process_set, False

    def is_member(self) -> bool:
        """An elastic job's reset may move this worker into the process set, or out of it."""
        if runtime.started and self._process_set.process_set_id is not None:
            is_global = self._process_set is global_process_set
            self._is_member = is_global or bool(self._process_set.included())
        return self._is_member

    def _groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups if self.is_member() else []

    def has_changed(self) -> bool:
        """Since the last call."""
        before = self._group_ids
        self._group_ids = [list(map(id, group["params"])) for group in self._groups()]
        return before != self._group_ids

    def names(self) -> dict[Tensor, str]:
        """A parameter without a given name is named after its present place, not its first."""
        names = dict(self._given_names)
        for group_index, group in enumerate(self._optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                names.setdefault(parameter, f"allreduce.noname.{group_index}.{index}")
        return names

    def members(self) -> dict[Tensor, str]:
        """The names of the optimizer's parameters, even on a rank outside the process set."""
        names = self.names()
        return {p: names[p] for group in self._optimizer.param_groups for p in group["params"]}

    def trainable(self) -> dict[Tensor, str]:
        """The names of the optimizer's parameters that can have gradients, frozen or not."""
        members = self.members() if self.is_member() else {}
        return {p: name for p, name in members.items() if p.is_floating_point() or p.is_complex()}
