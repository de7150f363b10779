"""More hosts than one level of the tree or one ring holds. The ranks load no framework."""

import json
import os
from array import array
from pathlib import Path

from harness import run, wait_until
from horovod.common import basics
from horovod.common.constants import ALLREDUCE, Sum
from horovod.common.runtime import runtime


def hosts(count):
    return ",".join(f"127.0.0.{number + 1}:1" for number in range(count))


def agents_connections():
    lists = Path(f"/proc/{os.getppid()}/task").glob("*/children")
    siblings = [Path("/proc", pid) for path in lists for pid in path.read_text().split()]
    agent = next(each for each in siblings if (each / "comm").read_text() == "hvd-agent\n")
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()]
    established = {f"socket:[{row[9]}]" for row in rows if row[3] == "01"}
    return sum(os.path.realpath(fd).rpartition("/")[2] in established for fd in agent.glob("fd/*"))


def allreduce(count):
    data = array("q", range(basics.rank(), basics.rank() + count))
    runtime.session.run(ALLREDUCE, data, data, str(count), 0, Sum)
    size = basics.size()
    assert data == array("q", range(size * (size - 1) // 2, 1 << 40, size)[:count])


def sums_and_connections():
    basics.init()
    allreduce(300_000)
    connections = agents_connections()
    allreduce(10)
    return connections


def test_27_hosts_need_no_mesh_and_all_reach_the_timeline(tmp_path):
    trace = tmp_path / "trace.json"
    connections = run(sums_and_connections, hosts=hosts(27), env={"HOROVOD_TIMELINE": trace}).values
    # The rendezvous, the tree of agents, the tree of Gloo's pairs and two rings.
    assert min(connections) >= 4 and max(connections) <= 1 + 9 + 5 + 4
    marks = [event["name"] for event in json.loads(trace.read_text()) if event["ph"] == "X"]
    assert sorted(map(int, marks)) == sorted([*range(27)] * 2)


def connects_before_any_collective():
    basics.init()
    wait_until(lambda: agents_connections() == 3, "the rendezvous, the tree and Gloo")
    allreduce(1)


def test_hosts_connect_while_the_rendezvous_is_sure_to_be_there():
    run(connects_before_any_collective, hosts=hosts(2))


def two_generations():
    for count in (1, 2):
        basics.init()
        allreduce(count)
        basics.shutdown()


def test_an_elastic_job_keeps_the_files_of_earlier_generations(tmp_path):
    flags = ["--min-np", 2, "--timeline-filename", "t.json", "--autotune"]
    run(two_generations, hosts=hosts(2), flags=[*flags, "--autotune-log-file", "log"], cwd=tmp_path)
    assert "allreduce.1" in (tmp_path / "t.json").read_text()
    assert "allreduce.2" in (tmp_path / "t.2.json").read_text()
    assert (tmp_path / "log").exists() and (tmp_path / "log.2").exists()


def two_recorded_generations():
    for count in (1, 2):
        basics.init()
        basics.start_timeline("t.json")
        allreduce(count)
        basics.shutdown()


def test_so_does_one_that_starts_its_timeline_itself(tmp_path):
    options = {"flags": ["--min-np", 2], "env": {"HOROVOD_TIMELINE": "DYNAMIC"}, "cwd": tmp_path}
    run(two_recorded_generations, hosts=hosts(2), **options)
    assert "allreduce.1" in (tmp_path / "t.json").read_text()
    assert "allreduce.2" in (tmp_path / "t.2.json").read_text()
