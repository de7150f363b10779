"""Ranks and links that hold a job up, and how the guards' findings are shown."""

import json

import pytest
from counting import PROGRAM, finish, pid_of

from harness import Cluster, monitoring, run_command, start, wait_until
from horovod.common.guards.links import slow_host

GUARDED = """
from horovod.common.arrays import Collective
from horovod.common.guards.guard import guards
from horovod.common.guards.parameters import Parameters, Subject
guards.prepare()
{work}
Collective(0, "gradients").on_arrays([np.zeros({elements}, np.float32)])
guard = guards.find(hvd.global_process_set, "test", lambda: Subject(["w"], [1]))
guard.step(Parameters(lambda _: np.full(1, {weight})))
"""
SLOW = "time.sleep(0.03 * (os.environ['HVD_WORKER_ID'] == '1'))"


def guarded(work="", elements=1, weight=0):
    step = GUARDED.format(work=work, elements=elements, weight=weight)
    return {"IN_STEP": step, "HVD_STRAGGLER_SECONDS": 1}


@pytest.mark.root
def test_a_straggler_is_logged_once_and_shown_with_other_findings():
    env = guarded(SLOW, weight="hvd.rank() == 2") | {"HVD_METRICS_ADDRESS": "127.0.0.1:9100"}
    with Cluster(1) as cluster, cluster.start(PROGRAM, hosts="node1:3", env=env) as job:
        pattern = r"rank 1 on host node1 is a straggler: .* taken (.*) times .* the job (\d+)% of"
        [(factor, cost)] = job.wait_for_output(pattern)
        assert float(factor) > 1.5 and int(cost) >= 10

        def by_rank(name):
            samples = monitoring.metrics(cluster.hosts[0], "127.0.0.1:9100")[name]
            return [value for _, value in sorted(samples, key=lambda it: it[0]["rank"])]

        wait_until(
            lambda: [it > 0 for it in by_rank("hvd_straggler_cost_ratio")] == [0, 1, 0], "it"
        )
        assert [it > 0 for it in by_rank("hvd_replica_differences_total")] == [0, 0, 1]
        assert by_rank("hvd_non_finite_total") == by_rank("hvd_slow_link_cost_ratio") == [0] * 3
        status = [*cluster.head.enter, "hvdctl", "status"]
        wait_until(lambda: "Warning: rank 1 on host node1 is" in run_command(status).stdout, "it")
        assert "Warning: the replicas differ in w: rank 2" in run_command(status).stdout
        [overview] = json.loads(run_command([*status, "--json"]).stdout)["jobs"]
        assert overview["hosts"][0]["ranks"][2]["replica_differences"] > 0
        assert finish(job).stderr.count("is a straggler") == 1


@pytest.mark.parametrize("fewest", [2, 3])
def test_a_straggler_is_evicted_unless_the_job_needs_it(fewest):
    flags = ["--evict-stragglers", "--min-np", fewest, "--max-restarts", 1]
    with start(PROGRAM, np=3, flags=flags, env=guarded(SLOW)) as job:
        if fewest == 3:
            job.wait_for_output("rank 1 on host localhost is slow, but stays")
        else:
            assert pid_of(job, 1, 2) == pid_of(job, 2, 3)
        assert "last commit" not in finish(job).stderr


@pytest.mark.root
def test_a_slow_link_is_named_and_its_host_evicted():
    options = {"flags": ["--evict-stragglers", "--min-np", 1], "env": guarded(elements=100_000)}
    with Cluster(3) as cluster:
        cluster.hosts[1].limit("40mbit")
        with cluster.start(PROGRAM, **options) as job:
            [rate] = job.wait_for_output(
                r"link of rank 1 on host node2 is slow: it carries (.*) MB"
            )
            pid_of(job, 1, 2)
            result = finish(job)
    # The link carries 5 MB/s. A send ends once the kernel has it, so the probe may read higher.
    assert float(rate) < 15 and "host node2 is slow, and leaves" in result.stderr


@pytest.mark.parametrize(
    ("rates", "culprit"),
    [
        ([90, 100, 110], None),
        ([1, 100], None),  # Of two hosts, either may be at fault.
        ([100, 1, 100, 100], 1),
        ([2, 1, 100], 1),
        ([1, 2, 100, 100], 1),
        ([2, 100, 100, 1], 0),
    ],
)
def test_the_host_that_slow_links_have_in_common_is_blamed(rates, culprit):
    assert (slow_host(rates) or [None])[0] == culprit
