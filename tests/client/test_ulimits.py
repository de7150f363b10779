"""Under a `ulimit`, a job either works or ends with an error that names the limit."""

import os

import pytest

from harness import run_command, smoke

TWO_HOSTS = "localhost:1,127.0.0.1:1"
# Root is exempt from the limits on processes and on descriptors in flight, and the kernel counts
# both for each user. So these jobs get a uid of their own, which may still reach the test's files.
AS_USER = [
    "setpriv",
    f"--reuid={2_000_000 + os.getpid()}",
    "--securebits=+no_setuid_fixup",
    "--inh-caps=+dac_override",
    "--ambient-caps=+dac_override",
]


def launch(limits, source="hvd.init(); report()", hosts=TWO_HOSTS, size=2, via=(), check=False):
    command = ["prlimit", *limits.split(), "hvdrun", "-np", size, "-H", hosts]
    return run_command([*via, *command, *smoke.command(source)], check=check)


@pytest.mark.parametrize(
    "limits", ["--as=500000000", "--data=200000000", "--fsize=1024000:unlimited", "--nofile=16:128"]
)
def test_a_job_works_where_it_can(limits):
    assert smoke.seen(launch(limits, check=True).stdout) == smoke.expected(1, 1)


def test_an_agent_that_a_rank_starts_works_in_little_address_space():
    result = run_command(["prlimit", "--as=300000000", *smoke.command()])
    assert smoke.seen(result.stdout) == smoke.expected(1)


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ("--fsize=1024000", "shared memory: File too large (ulimit -f is 1000 KiB)"),
        ("--nofile=12", "ulimit -n is 12"),
        ("--nofile=30", "ulimit -n is 30"),
        ("--as=40960000", "ulimit -v is 40000 KiB"),
    ],
)
def test_a_limit_that_is_too_low_is_named(limits, words):
    result = launch(limits)
    assert result.returncode != 0 and words in result.stderr, result.stderr


def test_an_agent_with_too_few_descriptors_for_its_ranks_says_so():
    result = launch("--nofile=50", hosts="localhost:8", size=8)
    assert "files open: Too many open files (ulimit -n is 50)" in result.stderr, result.stderr


def test_a_function_that_exceeds_the_limit_on_files_is_not_cut_short(tmp_path):
    """As when horovod.run() has no limit, but a host's supervisor does."""
    (tmp_path / "function").write_bytes(bytes(1 << 20))
    command = "exec prlimit --fsize=102400 hvdrun -np 1 --exchange-fd=3 cat 3<>function"
    result = run_command(["sh", "-c", command], cwd=tmp_path, check=False)
    assert "File too large (ulimit -f is 100 KiB)" in result.stderr, result.stderr


@pytest.mark.root
@pytest.mark.parametrize("count", [2, 8, 24])
def test_a_limit_on_processes_is_named(count):
    result = launch(f"--nproc={count}", via=AS_USER)
    assert result.returncode != 0 and f"ulimit -u is {count}" in result.stderr, result.stderr


@pytest.mark.root
@pytest.mark.extended
@pytest.mark.parametrize(
    ("option", "flag", "values"),
    [
        ("nofile", "-n", range(8, 72, 3)),
        ("nproc", "-u", range(1, 72, 3)),
        ("as", "-v", range(36 << 20, 200 << 20, 6 << 20)),
    ],
)
def test_no_value_of_a_limit_gives_a_hang_or_an_unexplained_end(option, flag, values):
    for value in values:
        result = launch(f"--{option}={value}", via=AS_USER)
        worked = smoke.seen(result.stdout) == smoke.expected(1, 1)
        assert worked or f"ulimit {flag} is" in result.stderr, f"{value}: {result.stderr}"
    assert worked


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("NOFILE", "len(os.listdir('/proc/self/fd')) + 1", "can't receive shared memory"),
        ("AS", "in_use + (2 << 20)", "bytes of shared memory"),
        pytest.param("NPROC", "1", "libhvd can't start a thread", marks=pytest.mark.root),
    ],
)
def test_a_rank_at_its_own_limit_gets_an_error_from_init(limit, value, words):
    source = f"""
        import resource
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_{limit}, [{value}] * 2)
        try:
            hvd.init()
        except RuntimeError as error:
            print(error)
    """
    via = AS_USER if limit == "NPROC" else ()
    output = launch("", source, hosts="localhost:1", size=1, via=via).stdout
    assert words in output and "(ulimit -" in output, output


MANY_SETS = """
    import itertools, signal
    from horovod.common.constants import FIND_PROCESS_SET, NO_REDUCTION

    def find(ranks):
        arguments = None, None, None, 0, *NO_REDUCTION, 0, ranks
        return runtime.session.run(FIND_PROCESS_SET, *arguments).value()

    def await_true(condition):
        while not condition():
            time.sleep(0.01)

    hvd.init()
    pids = array("i", [os.getpid() * (rank == hvd.rank()) for rank in range(hvd.size())])
    runtime.session.run(ALLREDUCE, pids, pids, "pids", 0, Sum)
    # Rank 0 asks for the sets, which all have the held ranks as members.
    others = [rank for rank in range(1, hvd.size()) if rank not in held]
    choices = itertools.product([False, True], repeat=len(others))
    sets = [[*held, *itertools.compress(others, chosen)] for chosen in choices]
    if hvd.rank() == 0:
        for rank in held if stop else []:
            await_true(lambda: ") T " in open(f"/proc/{pids[rank]}/stat").read())
        assert len({find(ranks) for ranks in sets}) == len(sets)
        if len(sets) == 1024:
            try:
                find([0])
            except ValueError as error:
                print(error)
        for rank in held:
            os.kill(pids[rank], signal.SIGCONT)
        os.mkdir("found")
    elif hvd.rank() in held and stop:
        os.kill(os.getpid(), signal.SIGSTOP)
    await_true(lambda: os.path.exists("found"))
    # A descriptor that came out of order would give these ranks different segments.
    for ranks in sets[::51] + sets[-1:]:
        if hvd.rank() in ranks:
            value = array("i", [hvd.rank()])
            runtime.session.run(ALLREDUCE, value, value, "in set", find(ranks), Sum)
            assert value[0] == sum(ranks)
    report()
"""


@pytest.mark.parametrize(
    ("held", "stop", "files"),
    [
        pytest.param([1], False, 1024, id="busy", marks=pytest.mark.extended),
        pytest.param([1], True, 1024, id="stopped"),
        pytest.param([1, 2, 3], True, 340, id="too-many-in-flight"),
    ],
)
def test_every_process_set_reaches_a_rank_that_does_not_wait(held, stop, files):
    source = f"\n    held, stop = {held}, {stop}{MANY_SETS}"
    via = AS_USER if os.geteuid() == 0 else ()
    result = launch(f"--nofile={files}", source, "localhost:12", 12, via, check=True)
    assert smoke.seen(result.stdout) == smoke.expected(12)
    assert ("the limit of 1024 process sets" in result.stdout) == (len(held) == 1)
