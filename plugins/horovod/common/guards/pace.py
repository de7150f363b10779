"""Finds a rank or a link that holds the others up.

All ranks take equally long from one check to the next. The one that waits least is the one that the
others wait for, and what even that one waits is the time that the bytes take.
"""

import os
import time
from typing import Any

import numpy as np

from horovod.common import supervisor
from horovod.common.guards.findings import findings, own_name
from horovod.common.guards.links import LinkProbe, slow_host
from horovod.common.guards.report import Report
from horovod.common.runtime import env_flag, env_seconds, is_elastic, runtime

_SLOWER = 1.5  # Than the others' median, in the time that a rank spends on its own work.
_LEAST_COST = 0.1
_LEAST_NETWORK_SHARE = 0.3
_NOTABLE_NETWORK_SHARE = 0.5
_LEAST_CHECKS = 3


class _Streak:
    """Whether the checks have long found something. It uses only numbers that all ranks have."""

    def __init__(self) -> None:
        self._least_seconds = env_seconds("HVD_STRAGGLER_SECONDS", 10)
        self._checks, self.seconds, self._lost = 0, 0.0, 0.0

    def lasts(self, holds: bool, seconds: float, lost: float) -> bool:
        self._checks = self._checks + 1 if holds else 0
        self.seconds = self.seconds + seconds if holds else 0
        self._lost = self._lost + lost if holds else 0
        return self._checks >= _LEAST_CHECKS and self.seconds >= self._least_seconds

    @property
    def cost(self) -> float:
        return self._lost / self.seconds


def _evict(note: supervisor.Note) -> None:
    if env_flag("HVD_EVICT_STRAGGLERS") and is_elastic():
        supervisor.tell(note, os.environ.get("HVD_RANKS_NEEDED", ""))


class Pace:
    def __init__(self, name: str) -> None:
        self._name = name
        self._straggling, self._networking = _Streak(), _Streak()
        self._last = time.monotonic(), runtime.session.vitals()[1]
        self._probe: LinkProbe | None = None
        self._share = 0.0  # Of the time, that went to the network before the probe.
        self._is_straggler = self._has_judged_links = False

    def measure(self, waited: float) -> tuple[int, int, int]:
        """The time since the last call, the wait in it, and the link's rate."""
        (then, waited_then), self._last = self._last, (time.monotonic(), waited)
        rate = self._probe.rate if self._probe else 0
        return int((self._last[0] - then) * 1e6), int((waited - waited_then) * 1e6), rate

    def judge(self, report: Report) -> None:
        if not report.is_complete or len(report.ranks) < 2:
            return
        elapsed = float(report.rows.elapsed_micros.mean()) / 1e6 + 1e-9
        waits = np.minimum(report.rows.waited_micros / 1e6, elapsed)
        self._judge_ranks(report, elapsed, elapsed - waits)
        if not self._has_judged_links and runtime.topology.host_count > 1:
            self._judge_links(report, elapsed, float(waits.min()))

    def _judge_ranks(self, report: Report, elapsed: float, busy: Any) -> None:
        own = float(busy[report.ranks == runtime.topology.rank][0])
        usual = float(np.sort(busy)[(len(busy) - 1) // 2])
        is_slow = own > max(_SLOWER * usual, usual + _LEAST_COST * elapsed)
        lasts = self._straggling.lasts(is_slow, elapsed, own - usual)
        if not lasts and not self._is_straggler:
            return
        self._is_straggler = lasts
        findings.straggler_cost = self._straggling.cost if lasts else 0
        if not lasts or not findings.is_news("straggler"):
            return findings.publish()
        text = (
            f"{own_name()} is a straggler: for {self._straggling.seconds:.0f} s its own work has "
            f"taken {own / max(usual, 1e-9):.1f} times as long as the others', which costs the job "
            f"{self._straggling.cost:.0%} of its time"
        )
        findings.publish(text)
        findings.warn(text)
        _evict(supervisor.Note.SLOW_RANK)

    def _judge_links(self, report: Report, elapsed: float, in_transit: float) -> None:
        is_much = in_transit > _LEAST_NETWORK_SHARE * elapsed
        lasts = self._networking.lasts(is_much, elapsed, in_transit)
        firsts = np.sort(np.unique(report.rows.host, return_index=True)[1])
        ring, rates = report.ranks[firsts].tolist(), report.rows.link_rate[firsts].tolist()
        if lasts and self._probe is None and len(ring) > 1:
            self._probe, self._share = LinkProbe(self._name, ring), self._networking.cost
        if not all(rates):
            return
        self._has_judged_links = True
        culprit, rank = slow_host(rates), runtime.topology.rank
        if culprit is not None and rank == ring[culprit[0]]:
            _, rate, usual = culprit
            findings.link_cost = self._share * (1 - rate / usual)
            text = (
                f"the link of {own_name()} is slow: it carries {rate / 1e6:.1f} MB/s, and the "
                f"others {usual / 1e6:.1f}, which costs the job {findings.link_cost:.0%} of its "
                "time"
            )
        elif culprit is None and rank == ring[0] and self._share > _NOTABLE_NETWORK_SHARE:
            findings.link_cost = self._share
            text = (
                f"the links between the hosts carry {min(rates) / 1e6:.1f} MB/s, and waiting for "
                f"them takes {self._share:.0%} of the job's time. Compression may help"
            )
        else:
            return
        findings.publish(text)
        if findings.is_news(("link", culprit is None)):
            findings.warn(text)
            if culprit is not None:
                _evict(supervisor.Note.SLOW_HOST)
