"""What users of HVD_TRANSPORT=fabric see, on libfabric's tcp provider."""

import dataclasses
import re

import pytest

from harness import Cluster, run_command, smoke
from horovod.common.network import Fabric, Transport
from horovod.runner import doctor, probes

FABRIC = {"HVD_TRANSPORT": "fabric", "FI_PROVIDER": "tcp"}
TWO_HOSTS = ["hvdrun", "-H", "localhost:1,127.0.0.2:1"]
LARGE_SUM = smoke.command("hvd.init(); print('sum', total(count=1 << 20))")
WARNING = "over TCP, although this host has RDMA (mlx5_1)"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"HVD_FABRIC_LIBRARY": "/no/libfabric.so"}, "libfabric can't be loaded (/no/libfabric.so"),
        ({"HVD_FABRIC_LIBRARY": "libm.so.6"}, "libm.so.6 is not libfabric"),
        ({"FI_PROVIDER": "nosuch"}, "finds no device for FI_PROVIDER=nosuch"),
        # Providers on sockets are never a silent stand-in for RDMA.
        ({"FI_PROVIDER": "^verbs,efa,cxi,opx,psm2"}, "finds no RDMA device"),
        ({"HVD_FABRIC_DEVICE": "mlx5_9"}, "HVD_FABRIC_DEVICE is mlx5_9, but libfabric has only"),
    ],
)
def test_what_is_missing_is_named(env, message):
    result = run_command([*TWO_HOSTS, *LARGE_SUM], env=FABRIC | env, check=False)
    assert result.returncode != 0 and message in result.output


def test_the_first_device_that_the_host_has_is_taken():
    env = FABRIC | {"HVD_FABRIC_DEVICE": "mlx5_9,lo"}
    assert run_command([*TWO_HOSTS, *LARGE_SUM], env=env).stdout.count("sum 3") == 2
    assert "device=lo\n" in run_command(["hvd-agent", "--fabric", "::1"], env=env).stdout


@pytest.mark.extended
def test_check_build_lists_libfabric():
    build = run_command(["hvdrun", "--check-build"], env={"FI_PROVIDER": "tcp"}).stdout
    assert re.search(r"\[X\] libfabric [\d.]+, for HVD_TRANSPORT=fabric \(tcp\S* on lo\)", build)


@pytest.fixture(scope="module")
def cluster():
    """Its hosts seem to have an RDMA device that is down, and one that is active."""
    with Cluster(2) as cluster:
        for host in cluster.hosts:
            host.shell(
                "mount -t tmpfs none /sys/class; mkdir /sys/class/infiniband"
                "; cd /sys/class/infiniband; mkdir -p mlx5_0/ports/1 mlx5_1/ports/1"
                "; echo '1: DOWN' >mlx5_0/ports/1/state; echo '4: ACTIVE' >mlx5_1/ports/1/state"
            )
        yield cluster


def on_head(cluster, *command, env=None, **options):
    return run_command([*cluster.head.enter, *command], env=cluster.env | (env or {}), **options)


@pytest.mark.root
@pytest.mark.parametrize(
    ("hosts", "env", "warnings"),
    [
        ("node1,node2", {}, 1),
        ("node1,node2", {"HVD_TRANSPORT": "gloo"}, 0),
        ("node1:2", {}, 0),
    ],
)
def test_a_job_says_once_that_rdma_is_idle(cluster, hosts, env, warnings):
    result = on_head(cluster, "hvdrun", "-H", hosts, *LARGE_SUM, env=env)
    assert result.stdout.count("sum 3") == 2
    assert result.stderr.count(WARNING) == warnings


@pytest.mark.root
def test_doctor_measures_the_transport_that_a_job_would_use(cluster):
    for host in cluster.hosts:
        host.limit("100mbit")
    try:
        output = on_head(cluster, "hvdctl", "doctor", "-H", "node1,node2", env=FABRIC).stdout
    finally:
        for host in cluster.hosts:
            host.shell("tc qdisc del dev eth0 root")
    speed = r"over libfabric \(tcp\S* on eth0\) takes \d+ us for 1 KiB, and sends ([\d.e-]+) Gbit/s"
    assert 0 < float(re.search(speed, output)[1]) < 0.2, output
    assert re.search(r"warning +node2: .* over TCP, while RDMA \(mlx5_1\) is idle", output)


def test_doctor_names_a_transport_that_can_not_work():
    env = FABRIC | {"FI_PROVIDER": "nosuch"}
    result = run_command(["hvdctl", "doctor"], env=env, check=False)
    assert result.returncode == 1
    assert re.search("error +.*no device for FI_PROVIDER=nosuch", result.stdout)


VERBS = Fabric("1.17", "verbs;ofi_rxm", "mlx5_0", is_rdma=True)


@pytest.mark.parametrize(
    ("transport", "fabric", "remedy"),
    [
        (Transport("gloo", ("mlx5_0",)), VERBS, "HVD_TRANSPORT=fabric, which would use mlx5_0"),
        (Transport("tcp", ("mlx5_0",)), Fabric(error="Install it"), "Install it. Then set"),
        (Transport("fabric", ("mlx5_0",)), VERBS, None),
        (Transport("gloo"), Fabric(), None),
    ],
)
def test_doctor_finds_idle_rdma(transport, fabric, remedy):
    plain = probes.Facts({}, 0, 8, 65536, -1, True, [], "", False)
    facts = dataclasses.replace(plain, transport=transport, fabric=fabric)
    findings = [*doctor.find_idle_rdma({"a": facts, "b": plain})]
    assert [(it.host, remedy in it.remedy) for it in findings] == [("a", True)] * bool(remedy)
    assert not [*doctor.find_idle_rdma({"a": facts})]
