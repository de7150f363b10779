"""What follows when the ranks' checksums differ."""

import collections
from collections.abc import Sequence

from horovod.common.guards.findings import Mode, findings, mode
from horovod.common.guards.report import Report
from horovod.common.runtime import is_elastic, runtime
from horovod.common.util import and_more

_MOST_LISTED = 8


def _ranks(ranks: Sequence[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + and_more(ranks, _MOST_LISTED)


def judge(report: Report, names: Sequence[str]) -> None:
    """`names` are the parameters that differ. All ranks come to the same verdict."""
    camps = collections.defaultdict(list)
    for rank, replica in zip(report.ranks.tolist(), report.rows.replica.tolist(), strict=True):
        camps[replica].append(rank)
    largest, *others = sorted(camps.values(), key=len, reverse=True)
    outliers = sorted(rank for camp in others for rank in camp)
    has_majority = len(largest) > len(outliers)
    is_whole_job = report.is_complete and len(report.ranks) == runtime.topology.size
    mends = has_majority and is_whole_job and is_elastic() and mode() is Mode.WARN
    # A parameter that is not in the job's state stays as it is.
    mends = mends and not findings.mended.issuperset(names)
    findings.mended.update(names if mends else ())
    text = f"the replicas differ in {and_more(names, 3)}: "
    if has_majority:
        text += f"{_ranks(outliers)} against the other {len(largest)}"
    else:
        text += (
            f"{_ranks(report.ranks.tolist())} have {len(camps)} versions, and none is a majority's"
        )
    if mends:
        text += ". All take the majority's state at the next commit"
    elif not has_majority:
        text += ". Were the first weights broadcast, as by broadcast_parameters()?"
    rank = runtime.topology.rank
    if rank in outliers or not has_majority:
        findings.replica_differences += 1
        findings.publish(text)
        findings.is_doubted |= mode() is Mode.ERROR
        if mends:
            findings.outvote()
    findings.refuse_if_asked(text)
    # A difference spreads to all parameters, and each turn would report it again.
    if (mends or findings.is_news(("replicas", *outliers))) and rank == report.ranks[0]:
        findings.warn(text)
