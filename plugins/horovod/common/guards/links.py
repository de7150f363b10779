"""Measures the link from each host to the next, since in a ring one slow link slows all alike."""

import contextlib
import statistics
import threading
import time
from collections.abc import Sequence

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
        self._session, self._name = runtime.session, name.encode()
        if (rank := runtime.topology.rank) in ring:
            place = ring.index(rank)
            peers = ring[place - 1], ring[(place + 1) % len(ring)]
            threading.Thread(target=self._run, args=peers, name="hvd-probe", daemon=True).start()

    def _run(self, source: int, target: int) -> None:
        session, channel = self._session, (0, self._name, GLOBAL_SET_ID)
        sent, times = np.zeros(_PROBE_BYTES, np.uint8), []
        with contextlib.suppress(HorovodInternalError):  # The training thread gets it too.
            # All receives are there from the start, so that no send waits for a slow peer's thread.
            receives = [
                session.receive(np.empty_like(sent), source, *channel)
                for _ in range(1 + _TIMED_SENDS)
            ]
            for _ in receives:
                began = time.monotonic()
                session.send(sent, target, *channel).wait()
                times.append(time.monotonic() - began)
            session.wait_all(receives)
            self.rate = max(int(_PROBE_BYTES / min(times[1:])), 1)  # The first opens connections.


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
