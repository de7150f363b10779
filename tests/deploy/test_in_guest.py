"""What needs a machine of its own: systemd, a container engine, NUMA nodes, netem and a kubelet."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from harness import systems, wheels

SCRIPTS = Path(__file__).with_name("guest")
KUBERNETES = Path(sys.prefix, "kubernetes/bin")
BASICS = ["iproute2", "openssl", "procps", "python3"]
CONTAINERS = ["apparmor", "ca-certificates", "containernetworking-plugins", "docker.io"]
PACKAGES = [*BASICS, *CONTAINERS, "conntrack", "dnsmasq-base", "iptables", "numactl"]
pytestmark = [
    pytest.mark.root,
    pytest.mark.checkout,
    pytest.mark.extended,
    pytest.mark.skipif(not systems.AVAILABLE, reason="needs QEMU and mmdebstrap"),
]


def fill_share(folder, wheel, checkout, **options):
    wheels.unpack(wheel, folder / "site", **options)
    shutil.copytree(checkout / "deploy", folder / "deploy")
    shutil.copy(SCRIPTS / "rank.py", folder)


@pytest.fixture(scope="module")
def share(wheel, checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    fill_share(folder, wheel, checkout)
    yield folder
    shutil.rmtree(folder)


def run_script(share, name, packages=PACKAGES, **options):
    script = (SCRIPTS / "common.sh").read_text() + (SCRIPTS / name).read_text()
    result = systems.boot(packages, share, script, **options)
    assert result.returncode == 0, result.stdout[-12000:]
    return result.stdout


def finished_ranks(output):
    return sorted(re.findall(r"rank (\d+) of (\d+) on (\d+) hosts is done", output))


def ranks(size, hosts):
    return [(str(rank), str(size), str(hosts)) for rank in range(size)]


def test_a_job_outlives_restarts_and_an_upgrade_of_the_services(share):
    output = run_script(share, "systemd.sh")
    assert "\nsystemd\n" in output
    assert finished_ranks(output) == sorted(ranks(2, 2) * 2)


def test_the_services_run_on_ubuntu_22_04(wheel, checkout, tmp_path):
    fill_share(tmp_path, wheel, checkout, python="3.10")
    output = run_script(tmp_path, "systemd.sh", [*BASICS, "e2fsprogs"], suite="jammy")
    assert "\nsystemd 249 " in output
    assert finished_ranks(output) == sorted(ranks(2, 2) * 2)


def test_agents_follow_their_ranks_to_a_numa_node(share):
    output = run_script(share, "numa.sh")
    assert finished_ranks(output) == sorted(ranks(2, 2) * 3)
    for name, nodes in {"first": "0", "second": "1", "unbound": "0-1"}.items():
        assert re.findall(rf"^{name} thread (.*)", output, re.M) == [nodes, nodes]
        windows = "\n".join(re.findall(rf"^{name} window .*", output, re.M))
        assert set(re.findall(r"interleave:(\S+)", windows)) == {nodes}
        assert set(re.findall(r" N(\d)=", windows)) == set(nodes.split("-"))


def test_sums_are_right_under_delay_and_loss(share):
    output = run_script(share, "netem.sh")
    assert finished_ranks(output) == sorted(ranks(4, 2) * 2)
    assert int(re.search(r"dropped (\d+)", output)[1]) > 20


def make_base_image(folder):
    """Like Docker's python image, with the packages that pip would fetch."""
    root = folder / "root"
    systems.bootstrap(root, ["python3-pip", "python-is-python3"])
    (root / "usr/lib/python3.11/EXTERNALLY-MANAGED").unlink()
    (root / "etc/pip.conf").write_text("[install]\nno-index=1\nfind-links=/packages\ncompile=0\n")
    (root / "usr/bin/micromamba").touch()
    download = ["pip", "download", "-q", "--python-version=3.11", "--only-binary=:all:"]
    download += ["--dest", root / "packages", "numpy", "cloudpickle", "safetensors"]
    subprocess.run([sys.executable, "-m", *download], check=True)
    subprocess.run(["tar", "-cf", folder / "base.tar", "-C", root, "."], check=True)
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def docker_output(share, wheel, checkout):
    """An emulator would compile for hours, so here `dev wheel` only copies the wheel.

    tests/packaging runs the real one in a bare Debian.
    """
    shutil.copy(systems.cached("image", 2, make_base_image) / "base.tar", share)
    for name in ("deploy", "examples"):
        shutil.copytree(checkout / name, share / "context" / name)
    shutil.copy(wheel, share / "context")
    (share / "context/dev").write_text('#!/bin/sh\nmkdir "$2" && cp /source/*.whl "$2"\n')
    (share / "context/dev").chmod(0o755)
    return run_script(share, "docker.sh")


def test_the_image_runs_jobs_in_one_container_and_across_two(docker_output):
    assert finished_ranks(docker_output) == sorted(ranks(2, 1) + ranks(2, 2))


def manifest_for_emulation(path):
    """The image is not in a registry and has no PyTorch, and the node is small and slow."""
    items = list(yaml.safe_load_all(path.read_text()))
    items = [item for item in items if item["kind"] != "PersistentVolumeClaim"]
    for pod in filter(None, (item["spec"].get("template") for item in items)):
        [container] = pod["spec"]["containers"]
        container["imagePullPolicy"] = "Never"
        container.pop("resources", None)
        container.get("readinessProbe", {})["timeoutSeconds"] = 30
        if container["command"][0] == "python":
            script = "rank.py"
            if "volumeMounts" in container:
                script = "resuming_rank.py"
                pod["spec"]["volumes"] = [{"name": "state", "hostPath": {"path": "/run/state"}}]
            container["command"][1:] = ["-c", (SCRIPTS / script).read_text()]
            container["env"].append({"name": "HVD_SILENCE_TIMEOUT_SECONDS", "value": "60"})
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


@pytest.mark.skipif(not KUBERNETES.exists(), reason="needs Kubernetes, which needs micromamba")
def test_a_kubelet_runs_the_manifests(share, docker_output, checkout):
    (share / "kubernetes").mkdir()
    parts = ("apiserver", "controller-manager", "scheduler", "proxy")
    for name in ("etcd", "kubectl", "kubelet", *(f"kube-{part}" for part in parts)):
        shutil.copy(KUBERNETES / name, share / "kubernetes")
    with tarfile.open(share / "pause.tar", "w") as archive:
        archive.add(Path(shutil.which("busybox")).resolve(), "busybox")
    for name in ("agents", "job", "resuming-job"):
        manifest = manifest_for_emulation(checkout / f"deploy/kubernetes/{name}.yaml")
        (share / f"{name}.json").write_text(manifest)
    output = run_script(share, "kubernetes.sh", timeout=2400)
    assert finished_ranks(output) == ranks(2, 2)
    first, second = map(int, re.findall(r"rank \d resumed at (\d+)", output))
    assert first == second >= 4
