"""The child processes of a rank leave its job alone. Most cases need no framework."""

import json
import re
import shutil
import sys
import textwrap

import pytest

from harness import run, run_command

PRELUDE = """
import json, multiprocessing, os, subprocess, sys, time
from horovod.common import basics as hvd, elastic
from horovod.common.objects import allgather_object, broadcast_object

def look():
    place = [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()]
    place += [hvd.cross_rank(), hvd.cross_size(), hvd.is_homogeneous()]
    return [*place, hvd.global_process_set.size()]

def try_collective():
    try:
        state = elastic.ObjectState(broadcast_object, hvd.rank)
        return elastic.run(lambda _: allgather_object(0))(state)
    except hvd.HorovodInternalError as error:
        return str(error)

def in_child(method, function):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(function)

def report(*values):
    os.write(1, f"report {json.dumps(values)}\\n".encode())
"""

FAMILY = """
early_environment = dict(os.environ)
first = hvd.ProcessSet([0])
hvd.init(process_sets=[first] * (os.environ.get("HOROVOD_SIZE") != "1"))

def visit():
    seen = [look(), first.included(), try_collective()]
    hvd.shutdown()
    hvd.init()
    return [*seen, look()]

def start_again(*words, **options):
    return json.loads(subprocess.check_output([sys.executable, __file__, *words], **options))

if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(visit() if sys.argv[1] == "child" else start_again("child")))
elif __name__ == "__main__":
    if "OMPI_COMM_WORLD_RANK" in os.environ:  # As programs do for torch.distributed.
        os.environ.update(RANK=str(hvd.rank()), WORLD_SIZE=str(hvd.size()), MASTER_ADDR="localhost")
    visits = [in_child(method, visit) for method in ("spawn", "forkserver", "fork")]
    visits += [start_again("grandchild"), start_again("child", env=early_environment)]
    for place, included, error, place_again in visits:
        assert place == place_again == look() and included == first.included(), visits
        assert "child of" in error, error
    report(hvd.rank(), allgather_object(hvd.rank()))
"""


def write(tmp_path, source):
    script = tmp_path / "script.py"
    script.write_text(PRELUDE + textwrap.dedent(source))
    return script


def reports(output):
    return sorted(map(json.loads, re.findall(r"report (.*)", output)))


def whole_job(size):
    return [[rank, list(range(size))] for rank in range(size)]


@pytest.mark.parametrize(
    ("hosts", "flags", "size"),
    [
        ("localhost:1", [], 1),
        ("localhost:2,127.0.0.1:1", [], 3),
        ("localhost:1,127.0.0.1:1", ["--min-np", "1"], 2),
    ],
    ids=["one rank", "two hosts", "elastic"],
)
def test_children_under_hvdrun(tmp_path, hosts, flags, size):
    assert reports(run(write(tmp_path, FAMILY), hosts=hosts, flags=flags).stdout) == whole_job(size)


VARIABLES = {
    "torchrun": "RANK=$r WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=$$",
    "srun": "SLURM_PROCID=$r SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=$$",
    "by hand": "HOROVOD_RANK=$r HOROVOD_SIZE=2 HOROVOD_LOCAL_SIZE=2",
}


@pytest.mark.parametrize("launcher", [*VARIABLES, "mpirun.openmpi", "mpirun.mpich"])
def test_children_under_other_launchers(tmp_path, launcher):
    if launcher in VARIABLES:
        command = ["sh", "-c", f'for r in 0 1; do {VARIABLES[launcher]} "$@" & done; wait', "sh"]
    elif shutil.which(launcher):
        flags = ["--allow-run-as-root", "--oversubscribe"] * (launcher == "mpirun.openmpi")
        command = [launcher, *flags, "-np", 2]
    else:
        pytest.skip(f"needs {launcher}")
    result = run_command(
        [*command, sys.executable, write(tmp_path, FAMILY)], env={"HOME": tmp_path}
    )
    assert reports(result.stdout) == whole_job(2), result.output


def test_the_children_of_a_lone_process_are_jobs_of_their_own(tmp_path):
    source = """
        hvd.init()
        if __name__ == "__main__":
            report(in_child("spawn", look) == look(), in_child("spawn", try_collective))
            report(True, try_collective())
    """
    assert (
        reports(run_command([sys.executable, write(tmp_path, source)]).stdout) == [[True, [0]]] * 2
    )


JOIN = "hvd.init(); report(hvd.rank(), allgather_object(hvd.rank()))"
AGAIN = "[sys.executable, __file__, 'again']"
LEAVE = "hvd.init(); allgather_object(0); hvd.shutdown()"
HANDOVERS = {
    "wrapper": f"subprocess.check_call({AGAIN})",
    "child after shutdown": f"{LEAVE}; subprocess.check_call({AGAIN})",
    "exec": f"{LEAVE}; os.execv(sys.executable, {AGAIN})",
}


@pytest.mark.parametrize("handover", HANDOVERS)
def test_a_process_that_is_not_in_the_job_may_start_the_rank(tmp_path, handover):
    source = f"if sys.argv[1:]:\n    {JOIN}\nelse:\n    {HANDOVERS[handover]}"
    assert reports(run(write(tmp_path, source)).stdout) == whole_job(2)


def test_workers_that_are_spawned_after_shutdown_do_not_join(tmp_path):
    source = """
        hvd.init()
        if __name__ == "__main__":
            place = look()
            allgather_object(0)
            hvd.shutdown()
            if place[0] == 0:
                report(in_child("spawn", look) == place)
    """
    assert reports(run(write(tmp_path, source)).stdout) == [[True]]


def test_a_rank_may_start_a_new_job(tmp_path):
    source = f"""
        import horovod

        def inner():
            hvd.init()
            return allgather_object(hvd.rank())

        if sys.argv[1:]:
            {JOIN}
        else:
            hvd.init()
            if hvd.rank() == 0:
                assert horovod.run(inner, num_proc=2) == [[0, 1]] * 2
                subprocess.check_call(["hvdrun", "-np", "2", *{AGAIN}])
            assert allgather_object(hvd.rank()) == [0, 1]
    """
    assert reports(run(write(tmp_path, source)).stdout) == whole_job(2)


def test_children_follow_an_elastic_job_that_shrinks(tmp_path):
    source = """
        hvd.init()

        @elastic.run
        def train(state):
            for method in ("forkserver", "spawn"):
                assert in_child(method, look) == look()
            state.commit()
            if os.environ["HVD_WORKER_ID"] == "0":
                os._exit(1)
            report(hvd.rank(), allgather_object(hvd.rank()))

        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["script"])
            train(elastic.ObjectState(broadcast_object, hvd.rank))
    """
    options = {"flags": ["--min-np", "1"], "env": {"PYTHONPATH": tmp_path}}
    result = run(write(tmp_path, source), hosts="localhost:1,127.0.0.1:1", **options)
    assert reports(result.stdout) == whole_job(1)


@pytest.mark.parametrize("flags", [[], ["--min-np", "1"]], ids=["static", "elastic"])
def test_a_childs_collective_is_no_reason_to_go_back_to_a_commit(tmp_path, flags):
    source = """
        hvd.init()

        def gather():
            return allgather_object(0)

        @elastic.run
        def train(state, method):
            assert method not in tried
            tried.append(method)
            in_child(method, gather)  # Like a DataLoader, the pool raises the child's error here.

        if __name__ == "__main__":
            tried = []
            for method in ("fork", "spawn"):
                try:
                    train(elastic.ObjectState(broadcast_object, hvd.rank), method)
                except hvd.HorovodInternalError as error:
                    report(method, "child of rank 0" in str(error))
    """
    result = run(write(tmp_path, source), np=1, flags=flags)
    assert reports(result.stdout) == [["fork", True], ["spawn", True]]


@pytest.mark.extended
def test_the_workers_of_a_data_loader(tmp_path):
    source = """
        import torch, horovod.torch

        hvd.init()
        torch.distributed.init_process_group("hvd")

        def collate(batch):
            return hvd.rank(), hvd.size(), torch.distributed.get_rank()

        if __name__ == "__main__":
            for method in ("spawn", "forkserver"):
                options = {"collate_fn": collate, "multiprocessing_context": method}
                loader = torch.utils.data.DataLoader(range(2), num_workers=1, **options)
                assert list(loader) == [(hvd.rank(), 2, hvd.rank())] * 2
            report(hvd.rank(), allgather_object(hvd.rank()))
    """
    assert reports(run(write(tmp_path, source), timeout=300).stdout) == whole_job(2)


@pytest.mark.extended
def test_a_child_that_uses_tensorflow(tmp_path):
    source = """
        import horovod.tensorflow

        hvd.init()

        def reduce():
            try:
                horovod.tensorflow.allreduce([1.0])
            except hvd.HorovodInternalError as error:
                return "child of rank 0" in str(error)

        if __name__ == "__main__":
            report(in_child("spawn", reduce), float(horovod.tensorflow.allreduce([1.0])[0]))
    """
    assert reports(run(write(tmp_path, source), np=1, timeout=300).stdout) == [[True, 1]]
