"""Programs that were written for torchrun or mp.spawn, and never mention hvd."""

import json
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from harness import Cluster, run, run_command, start, start_command
from harness.job import command_line

HOSTS = "localhost:2,127.0.0.1:1"
ON_HVD = ["--torch-backend", "hvd"]
PRELUDE = """
import os, sys, time, torch, torch.distributed as dist
def report(group=None):
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total, group=group)
    os.write(1, f"sum {total.item():g} on {dist.get_backend(group)}\\n".encode())
"""


def program(source):
    return PRELUDE + textwrap.dedent(source)


def sums(result):
    return sorted(re.findall(r"sum (\d+ on \w+)", result.stdout))


def stores(job):
    return [pid for pid in job.pids() if "TCPStore(" in " ".join(command_line(pid))]


def environments(*launcher, **options):
    show = "import os, json; os.write(1, json.dumps(dict(os.environ)).encode() + b'\\n')"
    output = run_command([*launcher, sys.executable, "-c", show], **options).stdout
    found = [json.loads(line[line.index("{") :]) for line in output.splitlines()]
    return sorted(found, key=lambda each: each.get("RANK", ""))


def test_ranks_get_what_torchrun_would_give_them(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--standalone"]
    [theirs] = environments(*torchrun)
    ours = environments("hvdrun", "-H", "localhost:1,127.0.0.1:2")
    wanted = {name for name in theirs if re.search("RANK|WORLD_SIZE|^MASTER_|^ROLE_", name)}
    assert len(wanted) == 11 and wanted <= set(ours[0])
    names = [
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "GROUP_RANK",
        "GROUP_WORLD_SIZE",
    ]
    assert ["".join(each[name] for name in names) for each in ours] == [
        "030102",
        "130212",
        "231212",
    ]
    assert len({(each["MASTER_ADDR"], each["MASTER_PORT"]) for each in ours}) == 1
    [bare] = environments("hvdrun", "-np", 1, "--no-torchrun-env")
    assert not wanted & set(bare)


def test_a_users_own_port_is_kept_unless_it_is_another_launchers():
    given = {"MASTER_ADDR": "here", "MASTER_PORT": "1234"}
    [kept] = environments("hvdrun", "-np", 1, env=given)
    assert given.items() <= kept.items() and kept["TORCHELASTIC_USE_AGENT_STORE"] == "False"
    [replaced] = environments("hvdrun", "-np", 1, env=given | {"RANK": 0, "WORLD_SIZE": 1})
    assert replaced["MASTER_ADDR"] == "127.0.0.1" and replaced["MASTER_PORT"] != "1234"


def test_gloo_meets_at_a_store_that_outlives_rank_0():
    source = """
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        dist.init_process_group("gloo")
        report()
        if dist.get_rank() == 0:
            dist.TCPStore(*address).set("word", "kept")
        dist.barrier()
        if dist.get_rank() == 2:
            time.sleep(2)
            print(dist.TCPStore(*address).get("word"))
    """
    result = run(program(source), hosts=HOSTS)
    assert sums(result) == ["6 on gloo"] * 3 and "b'kept'" in result.stdout


@pytest.mark.root
@pytest.mark.parametrize("hosts", ["node1,node2", "head,node1"])
def test_the_store_is_reached_from_other_machines(hosts):
    source = program("dist.init_process_group('gloo'); report(); dist.destroy_process_group()")
    with Cluster(2) as cluster:
        assert sums(cluster.run(source, hosts=hosts, np=2)) == ["3 on gloo"] * 2


@pytest.mark.root
def test_a_program_that_picks_its_own_port_is_unaffected():
    source = """
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
        dist.init_process_group("gloo")
        report()
        dist.destroy_process_group()
        import horovod.torch as hvd
        hvd.init()
        dist.init_process_group("gloo", "tcp://localhost:12356", rank=hvd.rank(), world_size=2)
        report()
        dist.destroy_process_group()
    """
    with Cluster(1) as cluster:
        assert sums(cluster.run(program(source), hosts="node1:2")) == ["3 on gloo"] * 4


def test_every_back_end_becomes_hvd_and_the_store_starts_only_when_it_is_used():
    source = """
        from torch.distributed import init_process_group, new_group
        init_process_group("nccl")
        for backend in (None, "gloo", "cpu:gloo,cuda:nccl"):
            report(new_group(backend=backend))
        report()
        while not os.path.exists("go"): time.sleep(0.02)
        store = dist.distributed_c10d._get_default_store()
        store.set(f"from {dist.get_rank()}", "hello")
        print(store.get(f"from {1 - dist.get_rank()}"))
        dist.destroy_process_group()
    """
    with start(program(source), flags=ON_HVD) as job:
        job.wait_for_output("sum 3", 8)
        assert not stores(job)
        (job.folder / "go").touch()
        result = job.wait()
    assert sums(result) == ["3 on hvd"] * 8 and result.stdout.count("b'hello'") == 2


def test_the_flag_says_when_it_has_had_no_effect_and_refuses_what_it_cannot_do():
    assert "had no effect" in run_command(["hvdrun", "-np", 2, *ON_HVD, "true"]).stderr
    for flags in (
        ["--torch-backend=nccl"],
        [*ON_HVD, "--min-np=1"],
        [*ON_HVD, "--no-torchrun-env"],
    ):
        result = run_command(["hvdrun", "-np", 2, *flags, "true"], check=False)
        assert result.returncode == 2 and "--torch-backend" in result.stderr


def test_an_elastic_job_refuses_to_train_copies():
    source = program("int(os.environ['WORLD_SIZE']) > 1 and dist.init_process_group('gloo')")
    result = run(source, flags=["--min-np", 2], check=False)
    assert result.returncode == 1 and "MASTER_ADDR" in result.stderr


@pytest.mark.parametrize("own", [{}, {"MASTER_PORT": "12399"}], ids=["hvdruns port", "own port"])
def test_a_subset_of_the_ranks_is_pytorchs_world(own):
    source = f"""
        os.environ.update({own})
        import horovod.torch as hvd
        if os.environ["RANK"] != "0":
            hvd.init([1, 2])
            dist.init_process_group("hvd")
            report()
            dist.destroy_process_group()
    """
    assert sums(run(program(source), np=3)) == ["3 on hvd"] * 2


def test_a_containers_size_of_1_does_not_hide_mpirun():
    source = """
        import horovod.torch
        dist.init_process_group("hvd")
        report()
        dist.destroy_process_group()
    """
    env = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "localhost", "MASTER_PORT": 23456}
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    assert (
        sums(run_command([*mpirun, sys.executable, "-c", program(source)], env=env))
        == ["3 on hvd"] * 2
    )


def test_a_ranks_helper_keeps_its_own_back_end():
    source = """
        if sys.argv[1:]:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        else:
            dist.init_process_group()
            assert os.system(f"{sys.executable} {sys.argv[0]} helper") == 0
        report()
        dist.destroy_process_group()
    """
    assert sums(run(program(source), flags=ON_HVD)) == ["1 on gloo"] * 2 + ["3 on hvd"] * 2


@pytest.mark.skipif(torch.__version__ < "2.6", reason="PyTorch's C++ can't reach a Python group")
def test_native_code_may_wait_for_one_call_several_times():
    source = """
        from torch.distributed._functional_collectives import all_reduce_coalesced
        dist.init_process_group()
        sums = all_reduce_coalesced([torch.ones(1), torch.ones(2)], "sum", dist.group.WORLD)
        print([each.sum().item() for each in sums])
        dist.destroy_process_group()
    """
    assert run(program(source), flags=ON_HVD).stdout.count("[2.0, 4.0]") == 2


SPAWN = program("""
    import horovod.torch, torch.multiprocessing as mp

    def work(rank):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
        dist.init_process_group("hvd", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([rank + 1.0])).backward()
        assert model.module.weight.grad.item() == 1.5
        report()
        dist.destroy_process_group()
        file = "file://" + os.path.abspath("file")
        dist.init_process_group("hvd", file, rank=1 - rank, world_size=2)
        assert horovod.torch.rank() == 1 - rank
        report()
        dist.destroy_process_group()

    if __name__ == "__main__":
        mp.spawn(work, nprocs=2)
""")


@pytest.mark.root
@pytest.mark.parametrize(
    "launcher",
    [
        [],
        ["hvdrun", "-np", 1],
        ["env", "SLURM_PTY_PORT=1", "SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=2"],
    ],
    ids=["alone", "hvdrun", "srun --pty"],
)
def test_an_explicit_rank_and_size_form_a_job_each_time(launcher, tmp_path):
    (tmp_path / "spawn.py").write_text(SPAWN)
    with Cluster(1) as cluster:
        command = [*cluster.head.enter, *launcher, sys.executable, tmp_path / "spawn.py"]
        assert sums(run_command(command)) == ["3 on hvd"] * 4


@pytest.mark.root
def test_an_explicit_rank_and_size_on_two_machines(tmp_path):
    source = """
        import horovod.torch
        dist.init_process_group("hvd", "tcp://node1:12355", rank=int(sys.argv[1]), world_size=2)
        assert horovod.torch.cross_size() == 2
        report()
        dist.destroy_process_group()
    """

    def rank(number):
        words = [sys.executable, "-c", program(source), number]
        return start_command([*cluster.hosts[number].enter, *words], env={"HOME": tmp_path})

    with Cluster(2) as cluster, rank(0) as first, rank(1) as second:
        assert sums(first.wait()) + sums(second.wait()) == ["3 on hvd"] * 2


def test_a_groups_own_blocking_call_returns_its_results():
    source = """
        dist.init_process_group()
        options = dist.AllreduceOptions()
        if hasattr(options, "asyncOp"):
            options.asyncOp = False
        work = dist.group.WORLD.allreduce([torch.ones(1)], options)
        print("results", work.result()[0].item(), work.get_future().wait()[0].item())
        dist.destroy_process_group()
    """
    assert run(program(source), flags=ON_HVD).stdout.count("results 2.0 2.0") == 2


def test_the_tutorials_scripts_work_as_it_says(checkout, tmp_path):
    text = Path(checkout, "docs/tutorial.md").read_text()
    alone, distributed, elastic = re.findall(r"```python\n(.*?)```", text, re.S)

    def losses(output):
        return dict(re.findall(r"step (\d+): loss ([\d.]+)", output))

    expected = losses(run_command([sys.executable, "-c", alone]).stdout)
    assert len(expected) == 10
    two_hosts = "localhost:1,127.0.0.1:1"
    assert losses(run(distributed, hosts=two_hosts).stdout) == expected
    crash = ["--min-np", 1, "CRASH=1"]
    assert (
        "was killed by SIGKILL"
        in run(distributed, hosts=two_hosts, flags=crash[2:], check=False).stderr
    )
    survived = run(elastic, hosts=two_hosts, flags=crash)
    assert "the job goes on with 1 rank" in survived.stderr and losses(survived.stdout) == expected
