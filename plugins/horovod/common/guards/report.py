"""The one message of a check, in which each rank tells all the others what it has measured."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from horovod.common.array_kinds import Survey
from horovod.common.constants import ALLREDUCE, Max
from horovod.common.process_sets import ProcessSet
from horovod.common.runtime import runtime

_LIMIT = 2**62


class Row(NamedTuple):
    """One rank's part. In a Report, each field has an entry for each member of the set."""

    replica: Any  # A checksum of all the parameters in the check. Never 0.
    host: Any  # A hash of its host's name.
    elapsed_micros: Any  # Since the check before.
    waited_micros: Any
    link_rate: Any  # Bytes a second to the next host, if it has just measured them.
    named_origin: Any  # 1 if it has said that NaNs began with it.
    onset: Any  # The step since which its gradients have not been finite, or 0.


class Report:
    """An allreduce with Max, in which zero says nothing. That suits a rank inside join().

    Nobody waits for it until the next step, so it costs no round trip, and two optimizers may send
    theirs in any order.
    """

    def __init__(
        self, name: str, process_set: ProcessSet, surveys: Sequence[Survey | None], row: Row
    ) -> None:
        count, size = len(surveys), len(process_set.ranks)
        values = np.zeros(3 * count + size * len(row), np.int64)
        self._parameters = values[: 3 * count].reshape(count, 3)
        self._rows = values[3 * count :].reshape(size, len(row))
        # One Max finds both the highest and the lowest checksum.
        self._parameters[:] = [
            (it.checksum % _LIMIT, _LIMIT - it.checksum % _LIMIT, not it.is_finite)
            if it
            else (0, 0, 0)
            for it in surveys
        ]
        self._rows[process_set.rank()] = row
        self.ranks = np.array(process_set.ranks)
        self._op = runtime.session.submit(
            ALLREDUCE, values, values, name, process_set.process_set_id, Max
        )

    def wait(self) -> None:
        self._op.wait()
        is_present = self._rows[:, 0] != 0
        self.is_complete = bool(is_present.all())
        self.ranks, self.rows = self.ranks[is_present], Row(*self._rows[is_present].T)

    def differing(self) -> list[int]:
        """The places of the parameters on which the ranks differ."""
        highest, mirrored_lowest, _ = self._parameters.T
        return np.flatnonzero(highest + mirrored_lowest > _LIMIT).tolist()

    def non_finite(self) -> list[int]:
        return np.flatnonzero(self._parameters[:, 2]).tolist()
