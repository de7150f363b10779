"""The timeline of real jobs, read as JSON and by Perfetto."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import torch

import horovod.torch as hvd
from harness import CaseTable, Cluster, run, wait_until
from harness.trace_processor import query

AWKWARD = 'a"b\\c\n],{"ph":"B"} größe'
SLICES = """
    select json_group_array(json_object(
        'row', process.name, 'host', thread.name, 'name', slice.name, 'ts', ts, 'dur', dur,
        'parent', (select name from slice up where up.id = slice.parent_id),
        'shape', extract_arg(slice.arg_set_id, 'args.shape')))
    from slice join thread_track on track_id = thread_track.id
        join thread using (utid) join process using (upid)"""
COMPLAINTS = "select json_group_array(name) from stats where value > 0 and severity != 'info'"
SHIFTING_SSH = """#!/bin/bash
[[ ${{@: -2:1}} == node2 ]] || exec {ssh} "$@"
exec {ssh} "${{@:1:$#-1}}" exec {shift} sh -c "$(printf %q "${{@: -1}}")"
"""

table = CaseTable(
    "localhost:2", "localhost:2,127.0.0.1:1", setup=hvd.init, env={"HOROVOD_TIMELINE": "DYNAMIC"}
)


def rows_of(path):
    """By name, the events of each row that are not metadata."""
    events = json.loads(Path(path).read_text())
    names = {e["pid"]: e["args"]["name"] for e in events if e.get("name") == "process_name"}
    return {
        name: [e for e in events if e["pid"] == pid and e["ph"] != "M"]
        for pid, name in names.items()
        if pid != 0
    }


def names_in(events, phase):
    return [event["name"] for event in events if event["ph"] == phase]


def traced(work, **options):
    """Rank 0 gets the rows."""
    with tempfile.NamedTemporaryFile() as file:
        hvd.start_timeline(file.name, **options)
        hvd.barrier()
        work()
        hvd.barrier()
        hvd.stop_timeline()
        if hvd.rank() == 0:
            return rows_of(file.name)
        assert not file.read()


@table.case(mark_cycles=[False, True], columns=[3, 3000])
def test_every_use_has_every_rank(mark_cycles, columns):
    hvd.allreduce(torch.ones(1), name="before")
    hvd.barrier()
    uses, x = 30, torch.ones(2, columns)  # Within one host, they meet without the agent.
    work = lambda: [hvd.allreduce(x, name="x") for _ in range(uses)]  # noqa: E731
    if rows := traced(work, mark_cycles=mark_cycles):
        events = rows["allreduce.x"]
        assert "allreduce.before" not in rows
        assert sorted(names_in(events, "X")) == sorted(map(str, [*range(hvd.size())] * uses))
        hosts = hvd.cross_size()
        begun = names_in(events, "B")
        assert begun.count("NEGOTIATE_ALLREDUCE") == begun.count("ALLREDUCE") == uses * hosts
        way = "SHM" if hosts == 1 else "AGENT" if columns == 3 else "GLOO"
        assert begun.count(f"{way}_ALLREDUCE") == uses * hosts
        assert names_in(events, "i") == ["CYCLE_START"] * uses * mark_cycles
        assert events[-1]["args"] == {"dtype": "float32", "shape": f"[2, {columns}]", "tensors": 1}


@table.case
def test_all_kinds_and_refusals():
    def work():
        hvd.allgather(torch.ones(2 + hvd.rank()), name="g")
        hvd.broadcast(torch.ones(1), 1, name="b")
        hvd.alltoall(torch.ones(hvd.size()), name="a")
        hvd.reducescatter(torch.ones(6), name="r")
        hvd.allreduce(torch.ones(0))
        with pytest.raises(Exception, match="bad"):
            hvd.allreduce(torch.ones(1 + hvd.rank()), name="bad")
        if hvd.rank() == 0:
            hvd.allreduce(torch.ones(1), name="alone")
        hvd.join()

    if rows := traced(work):
        for row in ["allgather.g", "broadcast.b", "alltoall.a", "reducescatter.r", "join.noname"]:
            assert row.partition(".")[0].upper() in names_in(rows[row], "B")
        assert any(row.startswith("allreduce.noname.") for row in rows)
        assert set(names_in(rows["allreduce.bad"], "B")) == {"NEGOTIATE_ALLREDUCE"}
        assert names_in(rows["allreduce.alone"], "X") == ["0"]


@table.case
def test_a_bad_path_is_an_error_and_loses_nothing():
    def work():
        if hvd.rank() == 0:
            with pytest.raises(ValueError, match="/no/such/folder.json: No such file"):
                hvd.start_timeline("/no/such/folder.json")
        hvd.allreduce(torch.ones(1), name="after")

    hvd.stop_timeline()
    if rows := traced(work):
        assert "allreduce.after" in rows


def late_rank(folder):
    os.chdir(folder)
    os.environ.update(HOROVOD_TIMELINE="trace.json")
    hvd.init()
    hvd.allreduce(torch.ones(1), name="first")
    if hvd.rank() == 0:
        wait_until(lambda: "allreduce.first" in Path("trace.json").read_text(), "the first event")
    hvd.barrier()
    time.sleep(0.3 * (hvd.rank() == 1))
    hvd.allreduce(torch.ones(100_000), name=AWKWARD)
    return time.monotonic()


def assert_rank_1_was_late(path):
    slices, complaints = query(path, SLICES, COMPLAINTS)
    assert complaints == [] and min(each["dur"] for each in slices) >= 0
    row = [each for each in slices if each["row"] == f"allreduce.{AWKWARD}"]
    assert {(each["name"], each["parent"]) for each in row} == {
        ("NEGOTIATE_ALLREDUCE", None),
        ("0", "NEGOTIATE_ALLREDUCE"),
        ("1", "NEGOTIATE_ALLREDUCE"),
        ("ALLREDUCE", None),
        ("QUEUE", "ALLREDUCE"),
        ("MEMCPY_IN_FUSION_BUFFER", "ALLREDUCE"),
        ("GLOO_ALLREDUCE", "ALLREDUCE"),
        ("MEMCPY_OUT_FUSION_BUFFER", "ALLREDUCE"),
    }
    runs = [each for each in row if each["name"] == "ALLREDUCE"]
    assert {(r["host"], r["shape"]) for r in runs} == {
        ("node1", "[100000]"),
        ("node2", "[100000]"),
    }
    ready = next(each["ts"] for each in row if each["name"] == "1")
    # Each host begins after rank 1 is ready, and before the other has finished.
    slack = 20_000_000
    assert ready - slack < min(r["ts"] for r in runs)
    assert max(r["ts"] for r in runs) < min(r["ts"] + r["dur"] for r in runs) + slack


@pytest.mark.root
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_perfetto_sees_both_hosts_on_one_clock(tmp_path):
    """Where time namespaces are allowed, the second host's clock is a day ahead."""
    shift = "unshare --time --monotonic 86400"
    if subprocess.run([*shift.split(), "true"], capture_output=True).returncode:
        shift = ""
    with Cluster(2) as cluster:
        ssh = tmp_path / "ssh"
        ssh.write_text(SHIFTING_SSH.format(shift=shift, ssh=cluster.folder / "bin/ssh"))
        ssh.chmod(0o755)
        path = f"{tmp_path}:{cluster.env['PATH']}"
        clocks = cluster.run(late_rank, tmp_path, env={"PATH": path}).values
    assert not shift or clocks[1] - clocks[0] > 86000
    assert_rank_1_was_late(tmp_path / "trace.json")


def test_a_bad_path_fails_init():
    program = "import horovod.common.basics as hvd; hvd.init()"
    result = run(program, env={"HOROVOD_TIMELINE": "/no/such.json"}, check=False)
    assert result.returncode != 0
    assert "Can't write the timeline /no/such.json: No such file" in result.stdout + result.stderr
