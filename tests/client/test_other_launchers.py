"""init() with no hvdrun, under the real launchers."""

import contextlib
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from harness import Cluster, run_command, smoke, start_command
from harness.job import command_line

pytestmark = pytest.mark.root

TWICE = "hvd.init(); total(); hvd.shutdown(); hvd.init(); report()"
ADDRESS, PORT = "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"
OPEN_MPI_5 = Path(sys.prefix, "openmpi5/bin")
MPIRUN = {
    "openmpi": [
        "mpirun.openmpi",
        "--allow-run-as-root",
        "--oversubscribe",
        "-x",
        "PYTHONPATH",
        "-H",
    ],
    "mpich": ["mpirun.mpich", "-hosts"],
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2) as cluster:
        # As Debian has it, the first host takes its own name for loopback.
        cluster.hosts[0].shell(
            "sed 's/.* node1$/127.0.1.1 node1/' /etc/hosts > /run/hosts;"
            "mount --bind /run/hosts /etc/hosts"
        )
        yield cluster


def start(cluster, host, command, **env):
    env = {**cluster.env, "HOME": cluster.folder, **env}
    return start_command([*cluster.hosts[host].enter, *command], env=env)


def finish(*jobs, check=True):
    with contextlib.ExitStack() as stack:
        return [job.wait(check) for job in [*map(stack.enter_context, jobs)]]


def places(*jobs):
    return smoke.seen("".join(result.stdout for result in finish(*jobs)))


def mpirun(kind, hosts, size):
    if not shutil.which(MPIRUN[kind][0]):
        pytest.skip(f"needs {kind}")
    return [*MPIRUN[kind], hosts, "-np", size]


@pytest.mark.parametrize("kind", MPIRUN)
@pytest.mark.parametrize(("hosts", "sizes"), [("node1:2", [2]), ("node1:2,node2:1", [2, 1])])
def test_mpirun(cluster, kind, hosts, sizes):
    command = [*mpirun(kind, hosts, sum(sizes)), *smoke.command(TWICE)]
    # Two at once, which must not mix.
    for result in finish(*[start(cluster, 0, command) for _ in range(2)]):
        assert smoke.seen(result.stdout) == smoke.expected(*sizes)
    cluster.assert_idle()


@pytest.mark.parametrize("kind", MPIRUN)
def test_mpirun_on_a_machine_without_ranks_and_with_no_shared_home(cluster, kind):
    command = [*cluster.head.enter, *mpirun(kind, "node1,node2", 2), "env", "HOME=/proc"]
    result = run_command([*command, *smoke.command()], env=cluster.env)
    assert smoke.seen(result.stdout) == smoke.expected(1, 1)


NODE_LISTS = {
    "head,gpu[2:7-9,12].lan@0(5)": "gpu07.lan",
    "n[1:3,5]a@0(2)": "n5a",
    "w-[1:0-3].job@0(4)": "w-1.job",
    "[2:10].0.0.1,login@0(2)": "login",
    "rack[1-2]n[08,15],gpu3": "rack1n08",
    "login,gpu[1-4]": "login",
}


def rank_that_looks_for(cluster, nodes):
    mpi = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2, "OMPI_MCA_orte_node_regex": nodes}
    slurm = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": nodes}
    env = (mpi if "@" in nodes else slurm) | {"HVD_JOB_ID": "j", "HOROVOD_START_TIMEOUT": 1}
    return start(cluster, 1, smoke.command(), **env)


def test_lists_of_nodes_are_read(cluster):
    # Side by side, since each rank waits out its timeout.
    results = finish(*[rank_that_looks_for(cluster, nodes) for nodes in NODE_LISTS], check=False)
    for first, result in zip(NODE_LISTS.values(), results, strict=True):
        assert f"waiting for the rendezvous on {first}, port" in result.stderr
        assert f"Set {ADDRESS}" in result.stderr


def test_a_job_outlives_its_rendezvous(cluster, tmp_path):
    source = f"""
        hvd.init(); report()
        while not os.path.exists("{tmp_path}/go"): time.sleep(0.02)
        assert total("large", 1 << 20) == 3
    """
    jobs = [rank(cluster, n, n, source, 2) for n in range(2)]
    jobs[0].wait_for_output("sum 3")
    [server] = [pid for pid in jobs[0].pids() if "--serve-ranks" in command_line(pid)]
    os.kill(server, signal.SIGKILL)
    (tmp_path / "go").touch()
    finish(*jobs)


def test_torchrun(cluster):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    one = [*torchrun, "--master-port=29400", *smoke.command()]
    two = [*torchrun, "--nnodes=2", "--master-addr=node1"]
    alone = start(cluster, 1, one)
    jobs = [start(cluster, n, [*two, f"--node-rank={n}", *smoke.command()]) for n in range(2)]
    assert places(alone) == smoke.expected(2)
    assert places(*jobs) == smoke.expected(2, 2)


def rank(cluster, number, host, source=TWICE, size=3, **env):
    env = {"HOROVOD_RANK": number, "HOROVOD_SIZE": size, ADDRESS: "node1", PORT: 7000, **env}
    return start(cluster, host, smoke.command(source), **env)


def test_variables_alone_whoever_comes_first(cluster):
    early = rank(cluster, 2, 1, "print('here'); " + TWICE)
    early.wait_for_output("here")
    assert places(rank(cluster, 0, 0), rank(cluster, 1, 0), early) == smoke.expected(2, 1)
    assert (cluster.folder / ".hvd/key").stat().st_mode & 0o777 == 0o600


def test_variables_alone_on_one_machine_need_no_address_and_no_key(cluster):
    env = {"HOROVOD_SIZE": 2, "HOROVOD_LOCAL_SIZE": 2, "HOME": None}
    loop = 'for r in 0 1; do HOROVOD_RANK=$r "$@" & done; wait'
    job = start(cluster, 0, ["sh", "-c", loop, "sh", *smoke.command()], **env)
    assert places(job) == smoke.expected(2)


@pytest.mark.parametrize("last", [0, 1, 2])
@pytest.mark.parametrize("hosts", [(0, 0, 1), (0, 0, 0)])
def test_a_rank_may_start_the_next_program_while_another_ends_the_last(cluster, hosts, last):
    source = f"{TWICE}; time.sleep(0.5 * (hvd.rank() == {last}))"
    thrice = ["sh", "-c", '"$@" && "$@" && "$@"', "sh", *smoke.command(source)]
    env = {ADDRESS: "node1", PORT: 7000} if any(hosts) else {"HOROVOD_LOCAL_SIZE": 3}
    env |= {"HOROVOD_SIZE": 3, "HVD_JOB_ID": "script"}
    jobs = [start(cluster, host, thrice, HOROVOD_RANK=n, **env) for n, host in enumerate(hosts)]
    assert places(*jobs) == sorted((smoke.expected(2, 1) if any(hosts) else smoke.expected(3)) * 3)


def test_a_subset_forms_a_job_of_its_own(cluster):
    jobs = [rank(cluster, 2 * host, host, "hvd.init([0, 2]); report()") for host in range(2)]
    assert places(*jobs) == smoke.expected(1, 1)


def test_a_killed_rank_is_named_and_nothing_stays(cluster):
    source = "hvd.init(); total(); hvd.rank() or os.kill(os.getpid(), 9); total()"
    _, survivor = finish(*[rank(cluster, n, n, source, 2) for n in range(2)], check=False)
    assert "rank 0 on host node1 was killed by SIGKILL" in survivor.stderr


def test_a_wrong_token_is_refused(cluster):
    with rank(cluster, 0, 0, size=2, HVD_JOB_TOKEN="right") as first:
        [result] = finish(rank(cluster, 1, 1, size=2, HVD_JOB_TOKEN="wrong"), check=False)
        assert "HVD_JOB_TOKEN must be the same" in result.stderr
        first.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in first.wait(check=False).stderr


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({ADDRESS: None}, f"set {ADDRESS}"),
        ({ADDRESS: None, "HVD_JOB_ID": "j"}, f"Set {ADDRESS}"),
        ({"HOME": "/proc"}, "set HVD_JOB_TOKEN"),
        ({PORT: 22}, f"if port 22 is taken, set {PORT}"),
        ({PORT: "http"}, f'{PORT} is "http"'),
        ({"HOROVOD_RANK": 3}, "must be a number from 0 to 2"),
        ({"HOROVOD_START_TIMEOUT": 1}, "of waiting for all 3 ranks to call init()"),
    ],
)
def test_what_is_missing_is_named(cluster, env, message):
    [result] = finish(rank(cluster, 0, 0, **env), check=False)
    assert message in result.stderr


def open_mpi_5():
    if not (OPEN_MPI_5 / "mpirun").exists():
        pytest.skip("needs Open MPI 5, which needs micromamba")
    return [OPEN_MPI_5 / "mpirun", "--allow-run-as-root", "--bind-to", "none", "-x", "PYTHONPATH"]


@pytest.mark.parametrize("launcher", ["head", "node1"])
def test_open_mpi_5_with_no_shared_home(cluster, launcher):
    machine = cluster.head if launcher == "head" else cluster.hosts[0]
    command = [*machine.enter, *open_mpi_5(), "-H", "node1:2,node2:1", "env", "HOME=/proc"]
    twice = ["sh", "-c", '"$@" && "$@"', "sh", *smoke.command(TWICE)]
    result = run_command([*command, *twice], env=cluster.env)
    assert smoke.seen(result.stdout) == sorted(smoke.expected(2, 1) * 2)


def test_open_mpi_4_without_its_list_of_nodes(cluster):
    # mpirun drops the list when it is longer than 1,024 characters, which takes a large cluster.
    command = [*cluster.head.enter, *mpirun("openmpi", "node1,node2", 2)]
    command += ["env", "-u", "OMPI_MCA_orte_node_regex"]
    command += smoke.command(TWICE + "; from mpi4py import MPI; assert MPI.COMM_WORLD.size == 2")
    assert smoke.seen(run_command(command, env=cluster.env).stdout) == smoke.expected(1, 1)


def test_a_launcher_that_says_its_size_only_through_pmix(cluster):
    as_pals = 'PALS_RANKID=$PMIX_RANK PALS_APID=1 exec env -u OMPI_COMM_WORLD_RANK "$@"'
    command = [*cluster.head.enter, *open_mpi_5(), "-H", "node1:2,node2:1", "sh", "-c", as_pals]
    result = run_command([*command, "sh", *smoke.command()], env=cluster.env | {"HOME": "/proc"})
    assert smoke.seen(result.stdout) == smoke.expected(2, 1)


# On a busy machine the second order sometimes hangs in MPI_Init(): see docs/schedulers.md.
@pytest.mark.parametrize(
    "order", ["{mpi}; hvd.init()", pytest.param("hvd.init(); {mpi}", marks=pytest.mark.extended)]
)
def test_mpi_works_beside_hvd_under_open_mpi_5(cluster, order):
    source = order.format(mpi="from mpi4py import MPI")
    source += "; assert MPI.COMM_WORLD.allreduce(1) == 2; report()"
    command = [*cluster.head.enter, *open_mpi_5(), "-H", "node1,node2", "--mca", "pml", "ob1"]
    command += ["-x", f"MPI4PY_LIBMPI={OPEN_MPI_5.parent}/lib/libmpi.so.40", *smoke.command(source)]
    assert smoke.seen(run_command(command, env=cluster.env).stdout) == smoke.expected(1, 1)


CONTAINER = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "localhost", "MASTER_PORT": 23456}


@pytest.mark.parametrize("kind", MPIRUN)
def test_a_containers_size_of_1_does_not_hide_mpirun(cluster, kind):
    source = "hvd.init(); report(); os.system(sys.argv[1])"
    child = shlex.join(smoke.command("hvd.init(); os.write(1, b'child of %d' % hvd.size())"))
    job = start(
        cluster, 0, [*mpirun(kind, "node1:2", 2), *smoke.command(source), child], **CONTAINER
    )
    [result] = finish(job)
    assert smoke.seen(result.stdout) == smoke.expected(2)
    assert result.stdout.count("child of 2") == 2


def test_pals_meets_on_the_first_node_of_the_allocation(cluster, tmp_path):
    (tmp_path / "nodes").write_text("node1\nnode2\n")
    env = CONTAINER | {"PMI_SIZE": 2, "PALS_LOCAL_SIZE": 1, "PBS_NODEFILE": tmp_path / "nodes"}
    jobs = [start(cluster, n, smoke.command(), PALS_RANKID=n, PALS_APID="a", **env) for n in (0, 1)]
    assert places(*jobs) == smoke.expected(1, 1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (CONTAINER | {"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 4}, "PALS_RANKID shows that a launcher"),
        ({"ALPS_APP_PE": 3}, "ALPS_APP_PE shows that a launcher"),
        ({"RANK": 1, "WORLD_SIZE": 2}, "does not say where ranks meet"),
    ],
)
def test_a_size_of_1_is_never_guessed(cluster, env, message):
    [result] = finish(start(cluster, 0, smoke.command(), **env), check=False)
    assert message in result.stderr


def test_the_variables_of_slurms_plug_in_for_cray_do_not_hide_srun(cluster):
    env = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "node[1-2]", "PMI_SIZE": 2}
    jobs = [
        start(cluster, n, smoke.command(), SLURM_PROCID=n, PALS_RANKID=n, PALS_APID=5, **env)
        for n in range(2)
    ]
    assert places(*jobs) == smoke.expected(1, 1)


def test_a_lone_process_that_has_started_mpi_is_alone(cluster):
    source = "os.environ['PMIX_RANK'] = '0'; hvd.init(); report()"  # As MPI_Init() does.
    assert places(start(cluster, 0, smoke.command(source))) == smoke.expected(1)


def test_a_torchrun_of_one_process_is_believed(cluster):
    env = CONTAINER | {"TORCHELASTIC_RUN_ID": "none", "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
    assert places(start(cluster, 0, smoke.command(), **env)) == smoke.expected(1)


USES_MPI = """
from mpi4py import MPI
hvd.init(); report()
os.write(1, f"world {MPI.COMM_WORLD.size} {os.getenv('COLOUR')} {os.getenv('SHADE')}\\n".encode())
"""


def test_hvdrun_launches_through_mpirun_on_request_and_otherwise_warns(cluster):
    def hvdrun(*flags):
        command = [*cluster.head.enter, "hvdrun", "-np", 3, "-H", "node1:2,node2:2", *flags]
        command += ["--mpi-args=-x COLOUR='dark red'", *smoke.command(USES_MPI)]
        result = run_command(command, env=cluster.env | {"SHADE": "deep"})
        assert smoke.seen(result.stdout) == smoke.expected(2, 1)
        return result

    assert hvdrun("--mpi").stdout.count("world 3 dark red deep") == 3
    alone = hvdrun()
    assert alone.stdout.count("world 1 dark red deep") == 3
    assert alone.stderr.count("each rank is alone in MPI.COMM_WORLD") == 1


@pytest.mark.parametrize("kind", ["mpich", "openmpi5"])
def test_hvdrun_launches_through_other_mpis(cluster, kind, tmp_path):
    real = open_mpi_5()[0] if kind == "openmpi5" else shutil.which(mpirun(kind, "", 0)[0])
    (tmp_path / "mpirun").write_text(f'#!/bin/sh\nexec {real} "$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    command = [*cluster.head.enter, "hvdrun", "--mpi", "-H", "node1:2,node2:1", *smoke.command()]
    result = run_command(command, env={"PATH": f"{tmp_path}:{cluster.env['PATH']}"})
    assert smoke.seen(result.stdout) == smoke.expected(2, 1)
