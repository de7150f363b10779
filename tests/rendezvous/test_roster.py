"""Hosts whose names are too long for every agent to get them all."""

import contextlib
import hashlib
import json
import os
import re
import signal

import pytest

from harness import Cluster, run_command, smoke, start_command, wait_until
from harness.job import command_line

pytestmark = pytest.mark.root

# All but the first are leaves of the tree, so each knows the root and the next two.
NAMES = [letter + hashlib.sha512(letter.encode()).hexdigest() * 2 for letter in "abcde"]
SOURCE = """
    hvd.init(); total("warm-up", 500_000); print("ready")
    while not os.path.exists(os.environ["GO"]): time.sleep(0.02)
    if str(hvd.rank()) != os.environ["LEAVER"]: total("last", 500_000)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(len(NAMES)) as cluster:
        yield cluster


@contextlib.contextmanager
def ranks(cluster, go, leaver=None):
    with contextlib.ExitStack() as stack:
        jobs = []
        for rank, (host, name) in enumerate(zip(cluster.hosts, NAMES, strict=True)):
            env = {
                "HOROVOD_RANK": rank,
                "HOROVOD_SIZE": len(NAMES),
                "HOROVOD_HOSTNAME": name,
                "HOROVOD_GLOO_RENDEZVOUS_ADDR": "node1",
                "HOROVOD_GLOO_RENDEZVOUS_PORT": 7000,
                "HVD_JOB_TOKEN": "token",
                "GO": go,
                "LEAVER": str(leaver),
            }
            command = [*host.enter, *smoke.command(SOURCE)]
            jobs.append(stack.enter_context(start_command(command, env=env)))
        for job in jobs:
            job.wait_for_output("ready")
        yield jobs


def hosts_in_status(machine):
    answer = run_command([*machine.enter, "hvdctl", "status", "--json"]).stdout
    return [host["name"] for host in json.loads(answer)["jobs"][0]["hosts"] if host["ranks"]]


def end_the_rendezvous(jobs):
    [server] = [pid for pid in jobs[0].pids() if "--serve-ranks" in command_line(pid)]
    os.kill(server, signal.SIGKILL)


def test_a_rank_that_leaves_is_named_with_its_host_without_the_rendezvous(cluster, tmp_path):
    with ranks(cluster, tmp_path / "go", leaver=2) as jobs:
        wait_until(lambda: hosts_in_status(cluster.hosts[2]) == NAMES, "the status of all hosts")
        end_the_rendezvous(jobs)
        (tmp_path / "go").touch()
        for job in [*jobs[:2], *jobs[3:]]:
            assert f"rank 2 on host {NAMES[2]} has exited" in job.wait(check=False).stderr


def test_a_broken_connection_names_both_hosts_without_the_rendezvous(cluster, tmp_path):
    """Only bulk goes from the third host to the second, whose name the third was not sent."""
    second, third = cluster.hosts[1:3]
    with ranks(cluster, tmp_path / "go") as jobs:
        end_the_rendezvous(jobs)
        # The third host's packets get a reset, and the second hears nothing.
        rule = f"ip daddr {second.address} meta l4proto tcp reject with tcp reset"
        chain = f"chain out {{ type filter hook output priority 0; {rule}; }};"
        third.shell(f"echo 'table ip cut {{ {chain} }}' | nft -f -")
        try:
            (tmp_path / "go").touch()
            errors = [job.wait(check=False).stderr for job in jobs]
        finally:
            third.heal()
    for error in errors:
        named = re.search(r"on host (\w+): The connection to host (\w+) failed", error)
        assert named and set(named.groups()) == set(NAMES[1:3]), error
