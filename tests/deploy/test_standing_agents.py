"""The services as deploy/systemd/install.sh leaves them, started through systemd's own tools."""

import configparser
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest

import horovod
from harness import Cluster, monitoring, run_command, smoke, start_command, wait_until

pytestmark = [pytest.mark.root, pytest.mark.checkout]

ALICE, BOB = 61001, 61002
UNITS = ["hvd-agent.service", "hvd-rendezvous.service"]
HOLD = """
    hvd.init(); report()
    while not os.path.exists(os.environ["RELEASE"]): time.sleep(0.05)
    report()
"""
# Any user can run this Python, which need not be true of the one that runs the tests.
PYTHON = "/usr/bin/python3"


def connect(host):
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect(f"/proc/{host.sshd.pid}/root/run/hvd/agent.sock")
    return link


class Site:
    """A rendezvous on the head, and a node agent on each host."""

    def __init__(self, stack, checkout):
        self.stack = stack
        self.cluster = stack.enter_context(Cluster(2))
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="site-")))
        self.root.chmod(0o755)
        shutil.copytree(horovod.__path__[0], self.root / "python/horovod")
        run_command(["hvdctl", "certificates", self.root / "made"])
        install = [
            checkout / "deploy/systemd/install.sh",
            "--root",
            self.root,
            "--serve-rendezvous",
        ]
        install += ["--certificates", self.root / "made", "--python", sys.executable]
        run_command([*install, "--rendezvous", "elsewhere", "--slots", 2])
        run_command([*install, "--rendezvous", "head", "--metrics", ":9447"])
        self.env = {**self.cluster.env, "HVD_CERTIFICATES": self.root / "etc/hvd"}
        self.notices = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.notices.bind(str(self.root / "notify"))
        self.notices.settimeout(60)
        self.rendezvous = self.activate("hvd-rendezvous", self.cluster.head)
        self.nodes = [self.start_node(host) for host in self.cluster.hosts]

    def unit(self, name):
        parser = configparser.ConfigParser(strict=False, interpolation=None)
        parser.read(self.root / "etc/systemd/system" / name)
        return parser

    def activate(self, name, machine):
        listen = self.unit(f"{name}.socket")["Socket"]
        service = self.unit(f"{name}.service")["Service"]
        path = listen.get("ListenSequentialPacket")
        flags = ["--seqpacket", "-l", path] if path else ["-l", listen["ListenStream"]]
        settings = [
            service["Environment"],
            *(self.root / "etc/hvd/hvd.env").read_text().split(),
            f"HVD_CERTIFICATES={self.root}/etc/hvd",
            f"NOTIFY_SOCKET={self.root}/notify",
            "WATCHDOG_USEC=1000000",
            "JOURNAL_STREAM=1:1",
        ]
        rights = service["CapabilityBoundingSet"].lower().replace("cap_", "+").split()
        command = ["systemd-socket-activate", *flags, *(f"--setenv={it}" for it in settings)]
        command += ["setpriv", "--no-new-privs", "--bounding-set=" + ",".join(["-all", *rights])]
        command += f"{self.root}{service['ExecStart']}".split()
        job = self.stack.enter_context(start_command([*machine.enter, *command], timeout=3600))
        job.wait_for_output("Listening on")
        if path:
            machine.shell(f"chmod {listen['SocketMode']} {path}")
        return job

    def start_node(self, host):
        """At boot systemd starts the service by itself. Here a rank's connection must start it."""
        node = self.activate("hvd-agent", host)
        connect(host).close()
        node.wait_for_output("^<6>registered with the rendezvous at head:7447")
        return node

    def as_user(self, uid, machine, command, **env):
        user = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--groups=777"]
        env = {"PYTHONPATH": self.root / "python", "HVD_NODE_SOCKET": None, "HOME": None, **env}
        return start_command([*machine.enter, *user, *command], env=self.env | env, cwd="/")

    def rank(self, uid, rank, source="hvd.init(); report()", **env):
        env = {"HOROVOD_RANK": rank, "HOROVOD_SIZE": 2, "HVD_JOB_ID": "train", **env}
        return self.as_user(uid, self.cluster.hosts[rank], smoke.command(source, PYTHON), **env)

    def run_job(self, uid):
        with self.rank(uid, 0) as first, self.rank(uid, 1) as second:
            assert smoke.seen(first.wait().stdout + second.wait().stdout) == smoke.expected(1, 1)

    def on_head(self, *words, check=True, **env):
        return run_command([*self.cluster.head.enter, *words], env=self.env | env, check=check)


@pytest.fixture(scope="module")
def site(checkout):
    with contextlib.ExitStack() as stack:
        yield Site(stack, checkout)


def process_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def agents_of(node):
    return [pid for pid in node.pids("hvd-agent") if pid != node.pid]


def test_the_units_are_enabled_sound_and_hardened(site):
    units = site.root / "etc/systemd/system"
    assert sorted(path.name for path in units.glob("*.wants/*")) == [
        "hvd-agent.service",
        "hvd-agent.socket",
        "hvd-rendezvous.socket",
    ]
    files = sorted(map(str, units.glob("hvd-*")))
    verify = f"mount --bind {site.root}/opt /opt; systemd-analyze verify {' '.join(files)}"
    assert run_command(["unshare", "--mount", "sh", "-ec", verify]).output == ""
    # Exposure out of 100; a unit with no hardening has 96.
    for unit, most in zip(UNITS, [35, 15], strict=True):
        run_command(
            ["systemd-analyze", "security", "--offline=yes", f"--threshold={most}", units / unit]
        )
    modes = {path.name: path.stat().st_mode & 0o777 for path in site.root.glob("etc/hvd/*.pem")}
    assert modes == {"node.pem": 0o600, "rendezvous.pem": 0o600, "user.pem": 0o644}


def test_readiness_watchdog_and_health(site):
    notices = [site.notices.recv(100) for _ in range(8)]
    assert notices[0] == b"READY=1"
    assert notices.count(b"WATCHDOG=1") >= 5
    assert monitoring.health(site.cluster.hosts[0], "127.0.0.1:7448") == "SERVING"


def test_hvdrun_finds_the_registered_hosts(site):
    assert (
        site.on_head("hvdctl", "hosts", "--rendezvous", "head").stdout
        == "node1 slots=2\nnode2 slots=2\n"
    )
    assert re.search(r"node2 +2 +0", site.on_head("hvdctl", "status", HVD_RENDEZVOUS="head").stdout)
    for flags in ([], ["--min-np", 4]):
        result = site.on_head("hvdrun", "--rendezvous", "head", *flags, *smoke.command())
        assert smoke.seen(result.stdout) == smoke.expected(2, 2)


def test_two_users_run_jobs_of_the_same_name_apart(site):
    host, release = site.cluster.hosts[0], site.root / "release"
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(site.rank(uid, rank, HOLD, RELEASE=release))
            for uid in (ALICE, BOB)
            for rank in range(2)
        ]
        for job in jobs:
            job.wait_for_output("sum 3")
        assert not any(job.pids("hvd-agent") for job in jobs)
        agents = {int(process_status(pid)["Uid"][0]): pid for pid in agents_of(site.nodes[0])}
        assert sorted(agents) == [ALICE, BOB]
        for uid, pid in agents.items():
            status = process_status(pid)
            assert (status["Uid"], status["Gid"]) == ([str(uid)] * 4,) * 2
            assert status["Groups"] == ["777"]
            assert {int(status[name][0], 16) for name in ("CapPrm", "CapEff", "CapAmb")} == {0}
            assert b"NOTIFY_SOCKET" not in Path(f"/proc/{pid}/environ").read_bytes()

        with site.as_user(BOB, host, [site.root / "opt/hvd/bin/hvdctl", "status", "--json"]) as ask:
            [own] = json.loads(ask.wait().stdout)["jobs"]
        assert (own["uid"], [len(it["ranks"]) for it in own["hosts"]]) == (BOB, [1, 1])
        counts = monitoring.metrics(site.cluster.head, "node1:9447")["hvd_generation"]
        assert [(labels["uid"], value) for labels, value in counts] == [
            (str(ALICE), 1),
            (str(BOB), 1),
        ]

        os.kill(agents[BOB], signal.SIGKILL)
        release.touch()
        assert [job.wait(check=False).stdout.count("sum 3") for job in jobs] == [2, 2, 1, 1]
    wait_until(lambda: not any(map(agents_of, site.nodes)), "the agents' end")


def test_root_starts_its_own_agent(site):
    site.run_job(0)
    assert "started an agent for uid 0" not in site.nodes[0].output


def test_a_wrong_token_is_refused(site):
    with site.rank(ALICE, 0, HVD_JOB_ID="t", HVD_JOB_TOKEN="a") as first:
        wait_until(lambda: agents_of(site.nodes[0]), "the first agent")
        with site.rank(ALICE, 1, HVD_JOB_ID="t", HVD_JOB_TOKEN="b") as second:
            assert "the job token is wrong" in second.wait(check=False).stderr
        with site.rank(ALICE, 1, HVD_JOB_ID="t", HVD_JOB_TOKEN="a") as second:
            assert "sum 3" in second.wait().stdout
        first.wait()


@pytest.mark.parametrize(
    ("request_", "refusal"),
    [(b"\x7e\x069.9", b"this process has hvd 9.9; install the same"), (b"\xff", b"")],
)
def test_another_version_or_garbage_is_refused(site, request_, refusal):
    with connect(site.cluster.hosts[0]) as link:
        link.send(request_)
        reply = link.recv(4096)
    assert reply[0] != 0 and refusal in reply


def test_certificates_are_checked_both_ways(site, tmp_path):
    run_command(["hvdctl", "certificates", tmp_path])
    again = run_command(["hvdctl", "certificates", tmp_path], check=False)
    assert "exists; choose another folder" in again.stderr

    def parts(folder):
        return re.findall(r"-----BEGIN.*?-----END.*?\n", (folder / "user.pem").read_text(), re.S)

    ours, theirs = parts(site.root / "made"), parts(tmp_path)
    for mixed in (theirs[:2] + ours[2:], ours[:2] + theirs[2:]):
        (tmp_path / "user.pem").write_text("".join(mixed))
        result = site.on_head(
            "hvdctl", "hosts", "--rendezvous=head", check=False, HVD_CERTIFICATES=tmp_path
        )
        assert (result.returncode, result.stdout) == (1, "")
        assert "not from the same run of `hvdctl certificates`" in result.stderr

    # A user's certificate does not make a node.
    for role in ("node", "user"):
        (tmp_path / f"{role}.pem").write_text("".join(ours))
    env = {"HVD_CERTIFICATES": tmp_path, "HVD_RENDEZVOUS": "head", "HVD_NODE_SOCKET": None}
    with start_command([*site.cluster.head.enter, "hvd-agent", "node"], env=env) as node:
        node.wait_for_output("refused: that takes the certificate in node.pem")
        node.send_signal(signal.SIGTERM)
        node.wait()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_restarts_spare_running_jobs_and_serve_new_ones(site, number):
    release = site.root / f"release{number}"
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(site.rank(BOB, n, HOLD, RELEASE=release)) for n in range(2)]
        for job in jobs:
            job.wait_for_output("sum 3")
        for service in (site.rendezvous, site.nodes[0]):
            service.send_signal(number)
            wait_until(lambda it=service: not Path(f"/proc/{it.pid}").exists(), "its end")
        site.rendezvous = site.activate("hvd-rendezvous", site.cluster.head)
        site.nodes[0] = site.activate("hvd-agent", site.cluster.hosts[0])
        site.run_job(ALICE)
        release.touch()
        assert [job.wait().stdout.count("sum 3") for job in jobs] == [2, 2]
