"""hvdctl status and doctor. Each test has machines of its own, and so sees no other job."""

import dataclasses
import json
import os
import re
import signal

import pytest

from harness import Cluster, monitoring, run_command, smoke, start_command, wait_until
from horovod.runner import doctor, probes

ODD_NAME = 'lo"ss\\\x1b[2J\n'
ODD_HOST = 'a"\\ $(b) \x9b2J'
# Rank 2 is slow. Once the file `stall` exists it stays away from the next collective.
LOPSIDED = f"""
    hvd.init()
    print("pid", hvd.rank(), os.getpid())
    while not os.path.exists("stall") or hvd.rank() != 2:
        time.sleep(0.1 * (hvd.rank() == 2))
        total({ODD_NAME!r}, 250_000)
    time.sleep(120)
"""


@pytest.fixture(scope="module")
def cluster():
    if os.geteuid():
        pytest.skip("needs root, for namespaces")
    with Cluster(2) as cluster:
        yield cluster


def hvdctl(cluster, *words, machine=None, env=None, **options):
    command = [*(machine or cluster.head).enter, "hvdctl", *words]
    return run_command(command, env=cluster.env | (env or {}), **options)


def ranks_of(job):
    return [rank for host in job["hosts"] for rank in host["ranks"]]


def test_status_shows_the_whole_job_from_any_of_its_machines(cluster):
    def status(machine=None):
        [job] = json.loads(hvdctl(cluster, "status", "--json", machine=machine).stdout)["jobs"]
        return job

    assert hvdctl(cluster, "status").stdout.startswith("No job")
    command = [*cluster.head.enter, "hvdrun", "-H", "node1:2,node2:1", *smoke.command(LOPSIDED)]
    env = cluster.env | {"HVD_METRICS_ADDRESS": ":9000", "HVD_HEALTH_ADDRESS": ":9001"}
    with start_command(command, env=env) as job:
        pids = [int(pid) for _, pid in sorted(job.wait_for_output(r"pid (\d) (\d+)", 3))]
        for machine in (cluster.head, cluster.hosts[0]):
            wait_until(lambda m=machine: status(m).get("slowest_rank") == 2, "the straggler")
        # A host's first report has no rates yet.
        wait_until(lambda: sum(it["bytes_per_second"] > 0 for it in ranks_of(status())) == 3, "all")
        now = status()
        assert (now["size"], [host["name"] for host in now["hosts"]]) == (3, ["node1", "node2"])
        assert [rank["pid"] for rank in ranks_of(now)] == pids
        for rank in ranks_of(now):
            assert 0 < rank["collectives_per_second"] < 15
            assert rank["bytes_per_second"] == pytest.approx(
                1e6 * rank["collectives_per_second"], 0.3
            )
        assert monitoring.health(cluster.head, "node2:9001") == "SERVING"
        sizes = monitoring.metrics(cluster.head, "node1:9000")["hvd_tensor_bytes_total"]
        assert [labels["rank"] for labels, value in sizes if value >= 1e6] == ["0", "1"]

        (job.folder / "stall").touch()
        os.kill(pids[2], signal.SIGSTOP)
        wait_until(lambda: ranks_of(status())[2]["stopped"], "the stop")
        wait_until(lambda: ranks_of(status())[0]["location"], "the place of the wait")
        wait_until(lambda: ranks_of(status())[2]["waiting_share"] == 0, "the rates to settle")
        with start_command([*cluster.head.enter, "hvdctl", "status", "--watch"]) as watch:
            watch.wait_for_output("The others wait most for rank 2 on host node2", 2)
            assert re.search(r"0 +node1 .* waits for .*lo.*ss.* at <string>:\d+", watch.stdout)
            assert re.search(r"2 +node2 .* stopped", watch.stdout)
            assert "\x1b" not in watch.stdout


def test_names_stay_text(cluster):
    env = {"HOROVOD_HOSTNAME": ODD_HOST, "HVD_JOB_ID": 'x",y="\\', "HVD_METRICS_ADDRESS": ":9002"}
    env |= {"HOROVOD_RANK": 0, "HOROVOD_SIZE": 2, "HOROVOD_LOCAL_SIZE": 2}
    rank = [*cluster.head.enter, *smoke.command("hvd.init(); report(); time.sleep(120)")]
    with start_command(rank, env=env) as job, start_command(rank, env=env | {"HOROVOD_RANK": 1}):
        job.wait_for_output("sum 3")
        wait_until(lambda: "running" in hvdctl(cluster, "status").stdout, "the ranks' rows")
        assert r"a\"\\ $(b) \xc2\x9b" in hvdctl(cluster, "status").stdout

        def series():
            return monitoring.metrics(cluster.head, "head:9002").get("hvd_generation")

        wait_until(series, "the metrics")
        assert {labels["job_id"] for labels, _ in series()} == {env["HVD_JOB_ID"]}


def test_doctor_measures_links_and_finds_the_slow_one(cluster, tmp_path):
    (tmp_path / "statistics.py").write_text("raise SystemExit('this is not the library')")
    flags = ["--host-discovery-script", "echo head,node1,node2:999"]
    cluster.hosts[1].limit("20mbit")
    try:
        env = {"NCCL_SOCKET_IFNAME": "^docker0,lo"}
        output = hvdctl(cluster, "doctor", *flags, env=env, cwd=tmp_path).stdout
    finally:
        cluster.hosts[1].shell("tc qdisc del dev eth0 root")
    assert re.search(r"head: [\d.]+ Gbit/s to node1, from eth0 \(10.77.0.100\)", output)
    assert re.search(r"warning +node2: only 0.0\d+ Gbit/s to head.*\n +To mend: check", output)
    assert "node2: 999 slots share" in output
    assert "errors: 0" in output


def test_doctor_names_every_broken_host(cluster):
    flags = ["--network-interface", "eth0"]
    result = hvdctl(
        cluster, "doctor", "-H", "nosuch,node1,10.77.0.100", "-p", 2, *flags, check=False
    )
    assert result.returncode == 1
    assert re.search(
        r"nosuch: ssh .*Could not resolve.*\n +To mend: correct the name", result.stdout
    )
    assert re.search(r"node1: ssh .*refused\n +To mend: start sshd", result.stdout)
    assert "a trial job ran on 1 of the hosts" in result.stdout

    cluster.hosts[0].partition(cluster.hosts[1])
    try:
        result = hvdctl(cluster, "doctor", "-H", "node1,node2", *flags, check=False)
    finally:
        cluster.hosts[0].heal()
    assert result.returncode == 1
    assert "To mend: let the hosts open TCP connections to each other" in result.stdout


SOUND = probes.Facts({"torch": "2.1"}, 0, 8, 65536, -1, True, ["H100"] * 2, "", True)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({}, None),
        ({"open_files": 256}, "only 256 files"),
        ({"locked_bytes": 65536}, "limited to 64 KiB"),
        ({"gpus": ["H100"]}, "2 slots share 1 GPUs"),
        ({"gpus": [], "gpu_error": "version mismatch"}, "nvidia-smi fails: version mismatch"),
        ({"nccl": False}, "NCCL is missing"),
        ({"versions": {"torch": "2.2"}}, "torch is 2.2, but 2.1 on a"),
        ({"versions": {}}, "torch is missing, but 2.1 on a"),
    ],
)
def test_doctor_judges_hosts(change, warning):
    facts = dataclasses.replace(SOUND, **change)
    findings = [
        *doctor.judge_host("c", 2, facts, skew=0),
        *doctor.compare_hosts({"a": SOUND, "b": SOUND, "c": facts}),
    ]
    warnings = [it for it in findings if it.severity != "ok"]
    assert [(it.host, warning in it.text, bool(it.remedy)) for it in warnings] == [
        ("c", True, True)
    ] * bool(warning)


def test_doctor_names_the_frameworks_that_hvd_would_refuse():
    versions = {
        "torch": "2.0.1+cu118",
        "tensorflow-cpu": "2.12.1",
        "keras": "2.13.1",
        "numpy": "1.0",
    }
    findings = doctor.judge_host("a", 2, dataclasses.replace(SOUND, versions=versions), skew=0)
    assert [(it.text, it.remedy) for it in findings if it.severity != "ok"] == [
        ("hvd would refuse torch 2.0.1+cu118", "install version 2.1 or a later one"),
        ("hvd would refuse tensorflow-cpu 2.12.1", "install version 2.13 or a later one"),
    ]


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["stat"],
        ["status", "--jsonl"],
        ["hosts"],
        ["certificates"],
        ["doctor", "node1"],
        ["check-gpu", "--max-mib=0"],
    ],
)
def test_misuse(words):
    result = run_command(["hvdctl", *words], check=False)
    assert (result.returncode, "usage: hvdctl" in result.stderr) == (2, True)
