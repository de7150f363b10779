"""Measures the link from each host to the next, since in a ring one slow link slows all alike."""

import contextlib
import functools
import statistics
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from horovod.common.constants import GLOBAL_SET_ID
from horovod.common.exceptions import HorovodInternalError
from horovod.common.runtime import runtime

_PROBE_BYTES = 2 << 20
_TIMED_SENDS = 3
_SLOWER = 3


class LinkProbe:
    """Sends beside the training, once. `ring` has one rank of each host, and all make one."""

    def __init__(self, name: str, ring: Sequence[int]) -> None:
        self.rate = 0  # Bytes a second to the next host, once that is known.
        self._session, self._channel = runtime.session, (0, name.encode(), GLOBAL_SET_ID)
        if (rank := runtime.topology.rank) in ring:
            place = ring.index(rank)
            # A slow receive would hold up a send of the same host, so neighbours take turns.
            steps = [
                functools.partial(self._send, ring[(place + 1) % len(ring)]),
                functools.partial(self._receive, ring[place - 1]),
            ]
            ordered = steps[::-1] if place % 2 else steps
            threading.Thread(target=self._run, args=ordered, name="hvd-probe", daemon=True).start()

    def _run(self, *steps: Callable[[], None]) -> None:
        with contextlib.suppress(HorovodInternalError):  # The training thread gets it too.
            for step in steps:
                step()

    def _send(self, target: int) -> None:
        sent, times = np.zeros(_PROBE_BYTES, np.uint8), []
        for _ in range(1 + _TIMED_SENDS):
            began = time.monotonic()
            self._session.send(sent, target, *self._channel).wait()
            times.append(time.monotonic() - began)
        # The first waits for the receiver, and opens the connection.
        self.rate = max(int(_PROBE_BYTES / min(times[1:])), 1)

    def _receive(self, source: int) -> None:
        """All at once, so that no send waits for this thread."""
        buffers = [np.empty(_PROBE_BYTES, np.uint8) for _ in range(1 + _TIMED_SENDS)]
        self._session.wait_all(
            [self._session.receive(it, source, *self._channel) for it in buffers]
        )


def slow_host(rates: Sequence[int]) -> tuple[int, float, float] | None:
    """The place of the host whose link is slow, its rate, and the others'. None if none stands out.

    `rates` are from each host to the next. A host that is slow both ways slows two in a row.
    """
    usual = statistics.median_high([*rates, max(rates)])
    slow = [rate * _SLOWER < usual for rate in rates]
    if len(rates) < 3 or not any(slow):
        return None
    places = range(len(rates))
    place = max((it for it in places if slow[it]), key=lambda it: (slow[it - 1], -rates[it]))
    return place, rates[place], usual
