"""What a guard needs to know of the parameters that an optimizer updates."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from horovod.common.array_kinds import NUMPY, Survey


class Subject(NamedTuple):
    """In an order that all ranks share. A parameter's index here is its place."""

    names: Sequence[str]
    sizes: Sequence[int]  # In elements.
    depths: Sequence[int] = ()  # Each one's position in the model, where that is not its place.

    def deepest(self, places: Sequence[int]) -> int:
        """Backward starts at the model's end, and NaNs spread from there to its beginning."""
        return max(places, key=self.depths.__getitem__) if self.depths else max(places)


class Parameters:
    """In host memory. `read` gives the parameter at a place as a NumPy array."""

    lag = 0  # The steps after which a result is there without waiting.

    def __init__(self, read: Callable[[int], Any]) -> None:
        self._read = read

    def survey(self, places: Sequence[int]) -> Callable[[], list[Survey | None]]:
        """Of the values as they are now. None is for a parameter that is not being reduced."""
        surveys: list[Survey | None] = [NUMPY.survey(np.asarray(self._read(it))) for it in places]
        return lambda: surveys

    def gradient_address(self, place: int) -> int | None:
        """Where the gradient was when it was submitted, if that is known."""
        return None

    def take_samples(self) -> Callable[[], list[list[int]]]:
        """For gradients that libhvd can't read. Each step since the last call has an entry.

        It has the places of this rank's gradients that were seen not to be finite.
        """
        return list

    def last_sample_is_bad(self) -> bool:
        return False
