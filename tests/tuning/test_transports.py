"""The direct TCP transport's connections, threads and interfaces, in real jobs."""

import os
from pathlib import Path

import numpy as np
import pytest

from harness import Cluster, abi, run, run_command
from horovod.common import basics
from horovod.common.constants import ALLREDUCE, Sum
from horovod.common.runtime import runtime

MEGABYTES = 12


def sum_and_count_helpers():
    """Returns the number of threads that help this host's exchanger."""
    basics.init()
    pattern = np.arange(MEGABYTES * 250_000, dtype=np.int32)
    data = pattern + basics.rank()
    runtime.session.run(ALLREDUCE, data, data, "x", 0, Sum)
    assert np.array_equal(data, 2 * pattern + 1)
    lists = Path(f"/proc/{os.getppid()}/task").glob("*/children")
    siblings = [Path("/proc", pid) for path in lists for pid in path.read_text().split()]
    agent = next(each for each in siblings if (each / "comm").read_text() == "hvd-agent\n")
    names = []
    for path in agent.glob("task/*/comm"):
        try:
            names.append(path.read_text())
        except OSError:  # Some of gRPC's threads come and go.
            continue
    # The first rank to leave ends the job, and with it the other agent's threads.
    runtime.session.run(ALLREDUCE, data[:1], data[:1], "counted", 0, Sum)
    return names.count("hvd-tcp\n")


@pytest.fixture(scope="module")
def cluster():
    """Two hosts with two cables between them, beside the network that leads to the launcher."""
    with Cluster(2) as cluster:
        first, second = cluster.hosts
        for n in (1, 2):
            first.shell(f"ip link add eth{n} type veth peer eth{n} netns {second.sshd.pid}")
            for number, host in enumerate(cluster.hosts, 1):
                host.shell(f"ip address add 10.78.{n}.{number}/24 dev eth{n}")
                host.shell(f"ip link set eth{n} up")
        for host in cluster.hosts:
            # The kernel takes up to a second to notice a carrier.
            host.shell(
                "until [ $(ip link | grep -c ' eth[12].* state UP') = 2 ]; do sleep .1; done"
            )
            host.shell("mount -t tmpfs none /sys/class/net")  # In its own mount namespace.
        yield cluster


def pretend_cards(cluster, *gigabits):
    for host in cluster.hosts:
        for n, speed in enumerate(gigabits):
            folder = f"/sys/class/net/eth{n}"
            host.shell(f"mkdir -p {folder}/device; echo {speed * 1000} > {folder}/speed")


def megabytes_by_interface(cluster, **env):
    def sent():
        lines = Path(f"/proc/{cluster.hosts[0].sshd.pid}/net/dev").read_text().splitlines()
        counts = {line.split()[0]: int(line.split()[9]) for line in lines[2:]}
        return np.array([counts[f"eth{n}:"] for n in range(3)])

    before = sent()
    cluster.run(sum_and_count_helpers, env=env)
    return pytest.approx(list((sent() - before) / 1e6), abs=1)


@pytest.mark.root
@pytest.mark.parametrize(
    ("gigabits", "env", "megabytes"),
    [
        ((1, 25, 25), {"HVD_TCP_THREADS": 2}, [0, 6, 6]),
        ((10, 10, 10), {"HVD_ENCRYPT": 1}, [4, 4, 4]),
        ((10, 1, 1), {"HVD_TCP_INTERFACES": "eth9,eth2,eth0"}, [6, 0, 6]),
        pytest.param((10, 1, 1), {}, [12, 0, 0], marks=pytest.mark.extended),
        ((1, 25, 25), {"HOROVOD_GLOO_IFACE": "eth0"}, [12, 0, 0]),
    ],
)
def test_the_fastest_interfaces_share_the_bytes(cluster, gigabits, env, megabytes):
    pretend_cards(cluster, *gigabits)
    assert megabytes_by_interface(cluster, **env) == megabytes


@pytest.mark.root
def test_an_interface_that_drops_packets_is_left_out_unless_it_was_named(cluster):
    pretend_cards(cluster, 1, 25, 25)
    rule = "table ip f { chain i { type filter hook input priority 0; iif eth1 drop; }; }"
    cluster.hosts[0].shell(f"echo '{rule}' | nft -f -")
    try:
        assert megabytes_by_interface(cluster) == [0, 0, 12]
        env = {"HVD_TCP_INTERFACES": "eth1,eth2", "HVD_SILENCE_TIMEOUT_SECONDS": 1}
        result = cluster.run(sum_and_count_helpers, env=env, check=False)
    finally:
        cluster.hosts[0].heal()
    assert "its packets get no answer" in result.stderr and result.returncode == 1


@pytest.mark.root
@pytest.mark.parametrize(
    ("gigabits", "env", "transport"),
    [
        ((10, 1, 1), {}, "gloo"),
        ((10, 10, 1), {}, "tcp"),
        ((0, 0, 0), {}, "gloo"),
        ((0, 0, 0), {"HVD_LINK_MEGABITS": 100_000}, "tcp"),
        ((25, 25, 25), {"HVD_TRANSPORT": "gloo"}, "gloo"),
    ],
)
def test_gloo_is_the_default_up_to_ten_gigabits(cluster, gigabits, env, transport):
    pretend_cards(cluster, *gigabits)
    host = cluster.hosts[0]
    command = [*host.enter, abi.PACKAGE / "bin/hvd-agent", "--transport", host.address]
    assert f"transport={transport}\n" in run_command(command, env=env).stdout


@pytest.mark.root
def test_rank_0s_link_chooses_for_all_hosts(cluster):
    pretend_cards(cluster, 1, 1, 1)
    cluster.hosts[0].shell("echo 25000 > /sys/class/net/eth0/speed")
    assert megabytes_by_interface(cluster) == [12, 0, 0]


def test_threads_can_be_set():
    env = {"HVD_TCP_CONNECTIONS": 4, "HVD_TCP_THREADS": 3}
    assert run(sum_and_count_helpers, hosts="localhost:1,127.0.0.1:1", env=env).values == [2, 2]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"HVD_TRANSPORT": "udp"}, "must be one of gloo, tcp"),
        ({"HVD_TCP_CONNECTIONS": 0}, "must be a whole number from 1 to 32"),
        ({"HVD_TCP_INTERFACES": "nic7,nic8"}, "No network interface named nic7 or nic8"),
    ],
)
def test_bad_transport_settings_fail_init(env, message):
    result = run(sum_and_count_helpers, hosts="localhost:1,127.0.0.1:1", env=env, check=False)
    assert result.returncode != 0 and message in result.stderr
