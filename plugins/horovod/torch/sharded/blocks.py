"""Lets an elementwise optimizer update a large tensor on the CPU block by block.

Unless it is fused, it makes some eight passes over each tensor and its state. A block stays in the
processor's cache from one pass to the next, and its temporaries need no fresh pages.
"""

from typing import Any

import torch
from torch import Tensor

from horovod.torch.grad_guard import raw_grad, set_raw_grad

ELEMENTS = 1 << 17  # In a block, for each thread.


class Blocks:
    """Views of a tensor, of its gradient and of its state, as so many parameters."""

    def __init__(self, target: Tensor, values: dict[str, Any]) -> None:
        self._target, self._values = target, values
        self._axis = max(
            range(target.ndim), key=lambda it: (target.size(it) > 1, target.stride(it))
        )
        count = -(-target.numel() // (ELEMENTS * torch.get_num_threads()))
        self.targets = target.chunk(count, self._axis)
        for block, gradient in zip(self.targets, self._cut(raw_grad(target), count), strict=True):
            set_raw_grad(block, gradient)
        self.states: list[dict[str, Any]] = [{} for _ in self.targets]
        for name, value in values.items():
            for state, part in zip(self.states, self._cut(value, count), strict=True):
                state[name] = part
        self._given = dict(self.states[0])

    def _cut(self, value: Any, count: int) -> Any:
        others = range(len(self.targets) - 1)
        if not isinstance(value, Tensor):
            return [value, *(value for _ in others)]
        if value.ndim:
            return value.chunk(count, self._axis)
        return [value, *(value.clone() for _ in others)]  # Each block counts its own steps.

    def keep_new_state(self) -> None:
        """For what the step has not updated in place, as when momentum has been turned on."""
        for name, value in self.states[0].items():
            if name not in self._given or value is not self._given[name]:
                if isinstance(value, Tensor) and value.ndim:
                    whole = torch.cat([state[name] for state in self.states], self._axis)
                    value = torch.empty_like(self._target, dtype=value.dtype).copy_(whole)
                self._values[name] = value
