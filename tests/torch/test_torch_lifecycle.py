"""Starting and stopping, and what a job costs while it runs."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch_support import PAIR, UNEVEN, assert_job_goes_on

import horovod.torch as hvd
from harness import CaseTable, Cluster, run, run_command, wait_until
from harness.job import command_line
from harness.keeper import descendants

table = CaseTable(PAIR, case_timeout=180)
GETTERS = [hvd.rank, hvd.size, hvd.local_rank, hvd.local_size, hvd.cross_rank, hvd.cross_size]


def test_before_init():
    assert not hvd.is_initialized()
    for call in [*GETTERS, hvd.mpi_threads_supported, hvd.stop_timeline]:
        with pytest.raises(ValueError):
            call()
    with pytest.raises(hvd.HorovodInternalError, match="init"):
        hvd.allreduce(torch.ones(1))
    assert hvd.gloo_built() is True and hvd.mpi_built() is False
    assert type(hvd.nccl_built()) is int and type(hvd.cuda_built()) is bool
    with pytest.raises(ImportError):
        import horovod.run.runner  # noqa: F401


def test_a_lone_process():
    script = """if True:
        import torch, horovod.torch as hvd
        hvd.init(); hvd.init()
        w = torch.nn.Parameter(torch.ones(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([w], lr=1))
        hvd.allreduce(3 * w).backward()
        optimizer.step()
        print(hvd.rank(), hvd.size(), w.item(), hvd.allgather_object("x"), hvd.join())
    """
    assert run_command([sys.executable, "-c", script]).stdout == "0 1 -2.0 ['x'] 0\n"


def test_a_daemon_thread_may_be_in_a_collective_at_exit():
    script = """if True:
        import contextlib, threading, time, numpy, horovod.torch as hvd
        from horovod.common.runtime import runtime
        hvd.init()
        def reduce(session=runtime.session):
            while True:
                with contextlib.suppress(hvd.HorovodInternalError):
                    session.run(0, [numpy.ones(3) for _ in range(99)], None, None, 0)
        for _ in range(8):
            threading.Thread(target=reduce, daemon=True).start()
        time.sleep(0.1)
    """
    assert run_command([sys.executable, "-c", script]).stderr == ""


def test_a_missing_framework_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; import horovod.torch"
    assert "pip install 'torch" in run_command([sys.executable, "-c", script], check=False).stderr


def restart(**options):
    if hvd.is_initialized():
        hvd.barrier()
    hvd.shutdown()
    hvd.init(**options)


@table.case
def test_static_process_sets():
    first, second = hvd.ProcessSet([0]), hvd.ProcessSet([1])
    restart(process_sets=[first, hvd.global_process_set, second])
    assert (first.process_set_id, second.process_set_id) == (1, 2)
    own = second if hvd.rank() else first
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum, process_set=own) == 1
    with pytest.raises(ValueError, match="dynamic"):
        hvd.add_process_set([0])
    for sets in ([hvd.ProcessSet([1, 0])], [first, hvd.ProcessSet([0])], [[0]], "static"):
        with pytest.raises(ValueError):
            restart(process_sets=sets)
        assert not hvd.is_initialized() and first.process_set_id is None


@table.case
def test_ranks_can_be_renumbered():
    restart(comm=[1, 0])
    assert hvd.rank() == 1 - int(os.environ["HOROVOD_RANK"])
    assert_job_goes_on()


@table.case
def test_one_rank_shuts_down_for_all():
    restart()
    if hvd.rank() == 0:
        pending = hvd.allreduce_async(torch.ones(1), name="never")
    hvd.barrier()
    if hvd.rank() == 0:
        for call in (lambda: hvd.synchronize(pending), hvd.barrier):
            with pytest.raises(hvd.HorovodInternalError, match="^Horovod has been shut down"):
                call()
    hvd.shutdown()


@table.case
def test_signals_interrupt_a_wait():
    restart()
    if hvd.rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            hvd.allreduce(torch.ones(1), name="interrupted")
    hvd.barrier()
    if hvd.rank() == 1:
        assert hvd.allreduce(torch.ones(1), name="interrupted") == 1


@table.case
def test_a_name_comes_free_though_nobody_waits():
    restart()
    first = hvd.allreduce_async(torch.ones(1), name="again")
    time.sleep(2)
    assert hvd.allreduce(torch.full([1], 2.0), name="again") == 2
    assert hvd.synchronize(first) == 1


@table.case
def test_join_takes_a_device_that_the_host_may_lack():
    restart()
    assert hvd.join(hvd.local_rank()) in (0, 1)


@table.case
def test_a_forked_child_leaves_the_job_alone():
    restart()
    if (child := os.fork()) == 0:
        hvd.shutdown()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert_job_goes_on()


@table.case
def test_more_than_2_to_the_31_elements():
    restart()
    huge = torch.zeros(2**31 + 16, dtype=torch.uint8)
    if hvd.rank() == 0:
        huge[0], huge[-1] = 7, 9
    hvd.broadcast_(huge, 0)
    assert (huge[0], huge[-1], huge.view(torch.int64).count_nonzero()) == (7, 9, 2)
    hvd.allreduce_(huge, op=hvd.Sum)
    assert (huge[0], huge[-1], huge.view(torch.int64).count_nonzero()) == (14, 18, 2)


def own_processes():
    """This rank and its agent."""
    family = descendants(os.getppid())
    agents = [pid for pid in family if "--supervised" in command_line(pid)]
    assert len(agents) == 1
    return [os.getpid(), *agents]


def footprint(pid):
    resident = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(resident[1]) / 1024, len(os.listdir(f"/proc/{pid}/fd"))


@table.case
def test_nothing_grows():
    restart()
    for index in range(20_000):
        if index == 2000:
            before = [footprint(pid) for pid in own_processes()]
        hvd.allreduce(torch.ones(1024), name=f"fresh.{index}")
    for _ in range(200):
        with pytest.raises(hvd.HorovodInternalError):
            hvd.allreduce(torch.ones(100_000 + hvd.rank()))
    for _ in range(30):
        restart()
    assert_job_goes_on()
    for pid, (megabytes, descriptors) in zip(own_processes(), before, strict=True):
        assert footprint(pid)[0] < megabytes + 20
        wait_until(lambda pid=pid, most=descriptors: footprint(pid)[1] <= most, "descriptors", 10)


def cpu_seconds():
    fields = [
        Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in own_processes()
    ]
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


@table.case
def test_nothing_spins():
    restart()
    hvd.barrier()
    before = cpu_seconds()
    time.sleep(1.5 * (1 + hvd.rank()))  # Both ranks idle; then rank 0 waits in the barrier.
    hvd.barrier()
    assert cpu_seconds() - before < 0.1


@table.case(layouts=[UNEVEN])
@pytest.mark.extended
def test_init_can_be_repeated_across_hosts():
    for _ in range(5):
        restart()
        assert_job_goes_on()


def sum_128_megabytes():
    hvd.init()
    # The loader's own use of /dev/shm must still fit.
    batches = iter(torch.utils.data.DataLoader(range(8), num_workers=2))
    next(batches)
    total = hvd.allreduce_(torch.full([2**25], hvd.rank() + 1.0), op=hvd.Sum)
    return total.min().item(), total.max().item(), len(list(batches))


@pytest.mark.root
def test_a_tiny_dev_shm():
    script = 'mount -t tmpfs -o size=1m none /dev/shm && "$@" && test -z "$(ls /dev/shm)"'
    via = ["unshare", "--mount", "sh", "-c", script, "sh"]
    assert run(sum_128_megabytes, np=4, via=via).values == [(10, 10, 7)] * 4


def train_a_little():
    hvd.init()
    w = torch.nn.Parameter(torch.full([500_000], float(hvd.rank())))
    hvd.broadcast_parameters([w], 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([w], lr=1))
    (hvd.rank() * w.sum()).backward()
    optimizer.step()
    return w.unique().tolist(), hvd.allgather_object(os.uname().nodename)


@pytest.mark.root
@pytest.mark.extended
def test_training_across_network_namespaces():
    with Cluster(2) as cluster:
        result = cluster.run(train_a_little, hosts=cluster.host_list(2, 1))
    assert result.values == [([-1.0], ["node1", "node1", "node2"])] * 3
