import io
import json
import random

import chaos
import pytest


@pytest.mark.root
@pytest.mark.parametrize("slow_too", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_job_survives_every_kind_of_fault(slow_too):
    # The faults with the least weight take seconds to detect. test_detection.py has them too.
    least = min(chaos.WEIGHTS.values())
    chosen = [kind for kind, weight in chaos.WEIGHTS.items() if slow_too or weight > least]
    kinds = random.Random(0).sample(chosen, len(chosen))
    result = chaos.run(kinds, seed=0, host_count=3)
    assert result.counts.total() == len(kinds)
    assert result.history.counts["generations"] > (5 if slow_too else 3)


@pytest.mark.root
@pytest.mark.parametrize("ddp", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_job_survives_the_faults_that_spare_no_host(ddp):
    result = chaos.run(["kill a rank", *chaos.LONE_WEIGHTS], seed=0, host_count=4, ddp=ddp)
    assert result.history.counts["lives"] == 6


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        ({"digest": "other"}, "differs"),
        ({"event": "start", "generation": 2, "step": 3}, "lost"),
        ({"event": "start", "generation": 2, "digest": "other"}, "not what was committed"),
        ({"event": "start", "job": "b", "step": 3}, "lost the durable"),
        ({"event": "start", "job": "b"}, "never committed"),
        ({"event": "restore", "digest": "other"}, "not the last good commit"),
        ({"event": "error", "text": "a wrong sum"}, "wrong sum"),
    ],
)
def test_the_checks_notice(second, complaint):
    first = {"event": "commit", "generation": 1, "size": 2, "step": 6, "digest": "same", "pid": 1}
    first |= {"job": "a", "corrupt": False}
    entries = first | {"event": "start"}, first, first | second
    history = chaos.History(io.StringIO("".join(json.dumps(entry) + "\n" for entry in entries)))
    history.least_resumed = 6
    with pytest.raises(AssertionError, match=complaint):
        history.read()
