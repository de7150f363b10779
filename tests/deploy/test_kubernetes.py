"""The manifests, on a real control plane. There is no kubelet: `Kubelet` does its part by hand."""

import base64
import contextlib
import json
import re
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness import Cluster, monitoring, run_command, smoke, start_command, wait_until
from harness.job import environment

PROGRAMS = Path(sys.prefix, "kubernetes/bin")
pytestmark = [
    pytest.mark.root,
    pytest.mark.checkout,
    pytest.mark.extended,
    pytest.mark.skipif(not PROGRAMS.exists(), reason="needs Kubernetes, which needs micromamba"),
]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def kubectl(cluster):
    folder, token = cluster.folder, secrets.token_hex(16)
    key, config = folder / "accounts.key", f"--kubeconfig={folder}/kubeconfig"
    subprocess.run(
        ["openssl", "ecparam", "-genkey", "-name", "prime256v1", "-out", key], check=True
    )
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}
    settings = {
        "clusters": [{"name": "c", "cluster": server}],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    (folder / "kubeconfig").write_text(json.dumps(settings))
    env = {"HOME": folder, "NO_PROXY": "*", "no_proxy": "*"}

    def call(*words, given=None, check=True):
        command = [*cluster.head.enter, PROGRAMS / "kubectl", config, *words]
        done = subprocess.run(
            command, input=given, env=environment(env), capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done

    with contextlib.ExitStack() as stack:

        def serve(program, *flags):
            command = [*cluster.head.enter, PROGRAMS / program, *flags]
            stack.enter_context(start_command(command, env=env, timeout=3600))

        serve("etcd", "--unsafe-no-fsync")
        serve(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--allow-privileged=false",
            "--disable-admission-plugins=ServiceAccount",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://localhost",
        )
        wait_until(lambda: not call("get", "--raw=/readyz", check=False).returncode, "the API")
        controllers = ["--controllers=job", "--leader-elect=false", "--secure-port=0"]
        serve("kube-controller-manager", config, *controllers)
        call("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        yield call


class Kubelet(contextlib.ExitStack):
    """Runs a pod's own command and variables on a machine, as process 1, with its capabilities."""

    def __init__(self, kubectl, checkout):
        super().__init__()
        self.kubectl, self.checkout = kubectl, checkout

    def value(self, pod, variable, machine):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            data = json.loads(self.kubectl("get", "secret", secret["name"], "-ojson").stdout)[
                "data"
            ]
            return base64.b64decode(data[secret["key"]]).decode()
        if field := source.get("fieldRef"):
            found = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field["fieldPath"])
            return pod["metadata"][found[1]][found[2]] if found else machine.name
        return variable["value"]

    def start(self, pod, machine, **more):
        [container] = pod["spec"]["containers"]
        env = {it["name"]: self.value(pod, it, machine) for it in container.get("env", [])}
        env |= {"PATH": environment()["PATH"], **more}
        added = container["securityContext"]["capabilities"].get("add", [])
        rights = ",".join(["-all", *(f"+{name.lower()}" for name in added)])
        command = [*machine.enter, "unshare", "--uts"]
        command += [] if pod["spec"].get("hostPID") else ["--pid", "--fork", "--mount-proc"]
        name = shlex.quote(pod["spec"].get("hostname", machine.name))
        command += ["sh", "-c", f'hostname {name}; exec "$@"', "sh"]
        command += ["setpriv", "--no-new-privs", f"--bounding-set={rights}"]
        command += ["env", "-i", *(f"{name}={value}" for name, value in env.items())]
        return self.enter_context(start_command(command + container["command"], cwd=self.checkout))


def publish(cluster, name, machine):
    with open(cluster.folder / "hosts", "a") as hosts:
        hosts.write(f"{machine.address} {name}\n")


def test_the_indexed_job_trains(cluster, kubectl, checkout):
    kubectl(
        "create", "secret", "generic", "hvd-train", f"--from-literal=token={secrets.token_hex()}"
    )
    assert kubectl("apply", "-f", checkout / "deploy/kubernetes/job.yaml").stderr == ""
    service = json.loads(kubectl("get", "service", "hvd-train", "-ojson").stdout)
    selector = ",".join(map("=".join, service["spec"]["selector"].items()))

    def pods():
        items = json.loads(kubectl("get", "pods", "-l", selector, "-ojson").stdout)["items"]
        return len(items) == 2 and items

    with Kubelet(kubectl, checkout) as kubelet:
        jobs = []
        for pod, host in zip(wait_until(pods, "the pods"), cluster.hosts, strict=True):
            jobs.append(kubelet.start(pod, host))
            publish(cluster, "{hostname}.{subdomain}".format_map(pod["spec"]), host)
        output = "".join(job.wait().stdout for job in jobs)
    assert float(re.findall(r"accuracy\D*([\d.]+)", output)[-1]) >= 97


def test_the_daemon_set_serves_pods(cluster, kubectl, checkout, tmp_path):
    kubectl("create", "namespace", "hvd")
    applied = kubectl("apply", "-f", checkout / "deploy/kubernetes/agents.yaml", "-ojson")
    assert applied.stderr == ""
    _, rendezvous, agents = (
        it["spec"].get("template") for it in json.loads(applied.stdout)["items"]
    )
    run_command(["hvdctl", "certificates", tmp_path])
    publish(cluster, "rendezvous.hvd.svc", cluster.head)
    with Kubelet(kubectl, checkout) as kubelet:
        kubelet.start(rendezvous, cluster.head, HVD_CERTIFICATES=tmp_path)
        for host in cluster.hosts:
            kubelet.start(agents, host, HVD_CERTIFICATES=tmp_path).wait_for_output("registered")
        port = agents["spec"]["containers"][0]["readinessProbe"]["grpc"]["port"]
        assert monitoring.health(cluster.head, f"node1:{port}") == "SERVING"
        env = {"HOROVOD_SIZE": 2, "HVD_JOB_ID": "pods", "HVD_NODE_SOCKET": None}
        jobs = [
            kubelet.enter_context(
                start_command([*host.enter, *smoke.command()], env=env | {"HOROVOD_RANK": rank})
            )
            for rank, host in enumerate(cluster.hosts)
        ]
        assert smoke.seen("".join(job.wait().stdout for job in jobs)) == smoke.expected(1, 1)


def test_the_resuming_job_is_valid_and_unprivileged(kubectl, checkout):
    manifest = checkout / "deploy/kubernetes/resuming-job.yaml"
    assert kubectl("apply", "--dry-run=server", "-f", manifest).stderr == ""


def test_kubeflows_pods_are_valid_and_unprivileged(kubectl, checkout):
    job = yaml.safe_load((checkout / "deploy/kubernetes/kubeflow.yaml").read_text())
    for replica in job["spec"]["pytorchReplicaSpecs"].values():
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, **replica["template"]}
        kubectl("create", "--dry-run=server", "-f-", given=json.dumps(pod))
    pod["spec"]["hostIPC"] = True
    refused = kubectl("create", "--dry-run=server", "-f-", given=json.dumps(pod), check=False)
    assert "violates PodSecurity" in refused.stderr
