"""Hosts as network namespaces on one bridge, each with a real sshd. Needs root.

    with Cluster(2, rate="1gbit") as cluster:
        cluster.run(function, hosts=cluster.host_list(2, 2))

The launcher runs on a machine of its own, which holds the bridge. No namespace has a name or a
route out, and all vanish with their processes.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import launch
from harness.job import EXIT_GRACE, Job, command_line, environment, wait_until

SUBNET = "10.77.0"
LIFETIME = 3600

# /run/sshd and /etc/hosts are replaced only in the machine's own mount namespace.
BOOT = """set -e
hostname {name}; ip link set lo up
mount --bind {folder}/hosts /etc/hosts
mount -t tmpfs none /run; mkdir /run/sshd
exec /usr/sbin/sshd -D -e -f {folder}/sshd_config
"""
SSHD_CONFIG = """HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PidFile none
StrictModes no
PermitUserRC no
MaxStartups 100
KexAlgorithms curve25519-sha256
SetEnv HOME={folder} PATH={path}
"""
SSH_CONFIG = """IdentityFile {folder}/key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
"""


class Machine:
    """One namespace. `name` and `address` both work in a host list."""

    def __init__(self, name, address, folder):
        self.name, self.address = name, address
        boot = BOOT.format(name=name, folder=shlex.quote(str(folder)))
        self.sshd = Job(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", boot], timeout=LIFETIME
        )
        # A command that follows these words runs on this machine.
        self.enter = ["nsenter", f"--target={self.sshd.pid}", "--net", "--mount", "--uts", "--wd=."]

    def shell(self, script):
        command = [*self.enter, "sh", "-ec", script]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def pids(self, program=None):
        """The processes that were started here through ssh."""
        return [pid for pid in self.sshd.pids(program) if pid != self.sshd.pid]

    def sent_bytes(self):
        lines = Path(f"/proc/{self.sshd.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == "eth0:")

    def limit(self, rate):
        """Limits what this host sends, in tc's units, such as "1gbit"."""
        self.shell(f"tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 20ms")

    def partition(self, *others, only=None):
        """Silently drops the traffic between this host and `others`, by default everyone.

        With `only` as "in" or "out", the other direction still works.
        """
        peers = ", ".join(other.address for other in others) or f"{SUBNET}.0/24"
        matches = {
            "in": "input priority 0; iif eth0 ip saddr",
            "out": "postrouting priority 0; oif eth0 ip daddr",
        }
        chains = [
            f"chain {way}bound {{ type filter hook {match} {{ {peers} }} drop; }};"
            for way, match in matches.items()
            if only in (None, way)
        ]
        self.shell(f"echo 'table ip partition {{ {' '.join(chains)} }}' | nft -f -")

    def heal(self):
        self.shell("nft flush ruleset")


class Cluster:
    def __init__(self, host_count, rate=None):
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
            names = ["head", *(f"node{number}" for number in range(1, host_count + 1))]
            addresses = {name: f"{SUBNET}.{100 + i}" for i, name in enumerate(names)}
            self._write_files(addresses)
            machines = []
            for name, address in addresses.items():
                machines.append(Machine(name, address, self.folder))
                stack.callback(machines[-1].sshd.close)
            for machine in machines:
                machine.sshd.wait_for_output("Server listening")
            self.head, *self.hosts = machines
            self._connect(rate)
            self.close = stack.pop_all().close

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def host_list(self, *slots):
        """host_list(2, 1) is "node1:2,node2:1"."""
        return ",".join(f"{host.name}:{n}" for host, n in zip(self.hosts, slots, strict=False))

    @property
    def env(self):
        """Makes `ssh` use this cluster's keys."""
        return {"PATH": f"{self.folder}/bin:{environment()['PATH']}"}

    def start(self, program, *args, hosts=None, env=None, **options):
        """Like harness.start(), from the head. By default each host has one rank."""
        hosts = hosts or self.host_list(*[1] * len(self.hosts))
        env = self.env | (env or {})
        return launch.start(program, *args, hosts=hosts, env=env, via=self.head.enter, **options)

    def run(self, program, *args, check=True, **options):
        with self.start(program, *args, **options) as job:
            result = job.wait(check)
        self.assert_idle()
        return result

    def assert_idle(self):
        for host in self.hosts:
            with contextlib.suppress(AssertionError):
                wait_until(lambda host=host: not host.pids(), "an idle host", EXIT_GRACE)
            assert not host.pids(), f"left on {host.name}: {[*map(command_line, host.pids())]}"

    def _write_files(self, addresses):
        folder = self.folder
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        (folder / "known_hosts").write_text(f"* {(folder / 'key.pub').read_text()}")
        (folder / "sshd_config").write_text(SSHD_CONFIG.format(folder=folder, path=os.defpath))
        (folder / "ssh_config").write_text(SSH_CONFIG.format(folder=folder))
        (folder / "bin").mkdir()
        ssh = folder / "bin/ssh"
        ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
        ssh.chmod(0o755)

    def _connect(self, rate):
        self.head.shell("ip link add eth0 type bridge")
        for host in self.hosts:
            self.head.shell(
                f"ip link add {host.name} master eth0 up type veth peer eth0 netns {host.sshd.pid}"
            )
            if rate:
                host.limit(rate)
        for machine in [self.head, *self.hosts]:
            machine.shell(f"ip address add {machine.address}/24 dev eth0; ip link set eth0 up")
