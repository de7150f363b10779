"""Shows an optimizer's parameters to its guard, without ever waiting for a GPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from horovod.common.agreement import fingerprint
from horovod.common.array_kinds import KINDS, Survey
from horovod.common.guards.guard import PERIOD, Guard, guards
from horovod.common.guards.parameters import Parameters, Subject
from horovod.common.process_sets import ProcessSet
from horovod.common.runtime import env_flag
from horovod.torch.array_kind import survey_on_gpu
from horovod.torch.compiler import never_compiled
from horovod.torch.grad_guard import any_grad, raw_grad


def _fetch(tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
    """Starts copying tensors of one shape from GPUs. The result waits for them, and lists them."""
    if not tensors:
        return list
    device = tensors[0].device
    stacked = torch.stack([it if it.device == device else it.to(device) for it in tensors])
    pinned = torch.empty(stacked.shape, dtype=stacked.dtype, device="cpu", pin_memory=True)
    pinned.copy_(stacked, non_blocking=True)
    copied = torch.cuda.current_stream(device).record_event()

    def result() -> list[Any]:
        copied.synchronize()
        return list(pinned.tolist())

    return result


def _has_plain_memory(parameter: Tensor) -> bool:
    if is_lazy(parameter) or type(values := parameter.detach()) is not Tensor:
        return False
    return KINDS[Tensor].is_plain(values)


class TensorParameters(Parameters):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._places = {id(parameter): place for place, parameter in enumerate(parameters)}
        self.lag = PERIOD // 2 if any(parameter.is_cuda for parameter in parameters) else 0
        self._samples_all = env_flag("HVD_SCAN_GRADIENTS")
        # For each step, and then the one under way: the sums of some gradients, by place.
        self._samples: list[dict[int, Tensor]] = [{}]
        self._last: dict[int, Tensor] = {}

    def survey(self, places: Sequence[int]) -> Callable[[], list[Survey | None]]:
        trained = {
            place: it.detach()
            for place in places
            if (it := self._parameters[place]).requires_grad and _has_plain_memory(it)
        }
        surveys = {place: KINDS[Tensor].survey(it) for place, it in trained.items() if it.is_cpu}
        on_gpus = [place for place in trained if place not in surveys]
        fetched = _fetch([survey_on_gpu(trained[place]) for place in on_gpus])

        def result() -> list[Survey | None]:
            for place, (checksum, is_finite) in zip(on_gpus, fetched(), strict=True):
                surveys[place] = Survey(checksum % 2**32, bool(is_finite))
            return [*map(surveys.get, places)]

        return result

    def gradient_address(self, place: int) -> int | None:
        gradient = any_grad(self._parameters[place])
        return None if gradient is None or gradient.is_sparse else int(gradient.data_ptr())

    def sample(self, parameters: Sequence[Tensor]) -> None:
        """Call it before a bucket on a GPU is reduced. One kernel sums its smallest gradient."""
        for parameter in parameters if self._samples_all else [min(parameters, key=Tensor.numel)]:
            gradient = raw_grad(parameter)
            if gradient is not None and not gradient.is_sparse and not gradient.is_complex():
                total = gradient.detach().sum(dtype=torch.float32)
                self._samples[-1][self._places[id(parameter)]] = total

    def end_step(self) -> None:
        self._last = self._samples[-1]
        self._samples.append({})
        del self._samples[: -PERIOD - 1]

    def take_samples(self) -> Callable[[], list[list[int]]]:
        steps = self._samples[:-1]
        self._samples = self._samples[-1:]
        places = [list(step) for step in steps]
        fetched = _fetch([total for step in steps for total in step.values()])

        def result() -> list[list[int]]:
            totals = iter(fetched())
            return [[it for it in step if not math.isfinite(next(totals))] for step in places]

        return result

    def last_sample_is_bad(self) -> bool:
        """Only a commit asks, which has waited for the GPU anyway."""
        return not all(map(math.isfinite, _fetch([*self._last.values()])()))


@never_compiled
class Watch:
    """One optimizer's link to its guard."""

    def __init__(self, names: Mapping[Tensor, str], tag: str, process_set: ProcessSet) -> None:
        """`names` is in the optimizer's order, which may differ between ranks."""
        depths, ordered = zip(*sorted(enumerate(names), key=lambda it: names[it[1]]), strict=True)
        sizes = [0 if is_lazy(it) else it.numel() for it in ordered]
        self._subject = Subject([names[it] for it in ordered], sizes, depths)
        self.parameters = TensorParameters(ordered)
        self._tag, self._process_set = f"{tag}.{fingerprint(sizes)}", process_set
        self._guard: Guard | None = None

    def before_update(self) -> None:
        guard = self._guard = guards.find(self._process_set, self._tag, lambda: self._subject)
        if self.parameters.lag:
            self.parameters.end_step()
            guard.origins.watch_samples(self.parameters)
        guard.step(self.parameters)

    def after_update(self) -> None:
        if self._guard and self._guard.origins.is_alert:
            self._guard.origins.confirm(self.parameters)


def watch_of(names: Mapping[Tensor, str], tag: str, process_set: ProcessSet) -> Watch | None:
    return Watch(names, tag, process_set) if names and guards.prepare() else None


@never_compiled
def watch_variables(
    find: Callable[[], Guard], variables: Sequence[Any], reduced: list[Any]
) -> list[Any]:
    """For Keras on PyTorch."""
    if (guard := find()).count():
        guard.inspect(TensorParameters([variable._value for variable in variables]))
    return reduced
