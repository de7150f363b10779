"""Keeps torch.compile out of hvd's own code."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Target = TypeVar("_Target", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def never_compiled(target: _Target) -> _Target:
    """For a function and all that it calls, or for the methods of a class."""
    if inspect.isclass(target):
        for name, method in list(vars(target).items()):
            if inspect.isfunction(method) and name != "__init__":
                setattr(target, name, never_compiled(method))
        return target
    if not hasattr(_frames, "_FrameExecStrategy"):  # An older PyTorch.
        return torch._disable_dynamo(target)
    # These marks do what that wrapper does, and cost nothing for each call. The first stops the
    # compiler at the function's own frame, and the second when it traces a caller.
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(target.__code__, _frames._FrameExecStrategy(skip, skip))
    target._torchdynamo_disable = True  # type: ignore[attr-defined]
    return target
