"""`hvdctl doctor`: checks hosts by the same route that a job takes, and says how to mend them."""

import argparse
import collections
import os
import resource
import statistics
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from horovod.common import frameworks
from horovod.common.util import release
from horovod.runner import host_flags, probes
from horovod.runner.hvdrun import JobFailed, launch

_MIN_OPEN_FILES = 1024
_CLOCK_SECONDS = 5
_PARALLEL_HOSTS = 32
# By the kind of the failure.
_REMEDIES = {
    "supervisor_late": "check that the host is up and that `ssh HOST true` needs no prompt",
    "wrong_version": "install the same version of hvd on every host",
    "no_folder": "let the user enter that folder, or start from another",
    "no_interface": "list each host's interface in --network-interface",
    "no_route_to_launcher": "let the host open TCP connections to this machine, on any port",
}
# ssh and the remote shell give their reasons only as text. The first matching entry applies.
_HINTS = {
    "Could not resolve": "correct the name, or add it to DNS or /etc/hosts",
    "Permission denied (": "set up a login with no prompt: ssh-copy-id HOST, or pass -i KEY",
    "ssh: connect": "start sshd there and let its port through; -p names another port",
    "No such file": "install Python and hvd there under the same paths as here",
    "not found": "install Python and hvd there under the same paths as here",
}
_TRANSPORTS = {"gloo": "Gloo (TCP)", "tcp": "TCP", "oneccl": "oneCCL"}
_OPEN_PORTS = "let the hosts open TCP connections to each other on any port, or choose another network with --network-interface"  # noqa: E501


class Finding(NamedTuple):
    severity: str  # "ok", "warning" or "error".
    host: str
    text: str
    remedy: str = ""


def _gbit(bits: float) -> str:
    return f"{bits / 1e9:.3g} Gbit/s"


def _examine(host: str, slots: int, flags: list[str]) -> tuple[probes.Facts | None, list[Finding]]:
    asked = time.time()
    try:
        [facts] = launch(
            probes.gather_facts, [os.getcwd()], None, [*flags, f"--hosts={host} 1"], quiet=True
        )
    except JobFailed as failure:
        cause = failure.cause
        hint = next((_HINTS[words] for words in _HINTS if words in str(failure)), "")
        remedy = _REMEDIES.get(cause.kind, hint)
        return None, [Finding("error", host, cause.details or str(failure), remedy)]
    skew = max(asked - facts.time, facts.time - time.time())
    findings = [*judge_host(host, slots, facts, skew)]
    if error := _judge_transport(host, facts):
        return None, [*findings, error]
    return facts, findings


def _judge_transport(host: str, facts: probes.Facts) -> Finding | None:
    if facts.transport.error:
        return Finding("error", host, facts.transport.error)
    if facts.transport.name == "fabric" and facts.fabric.error:
        return Finding("error", host, facts.fabric.error)
    return None


def judge_host(host: str, slots: int, facts: probes.Facts, skew: float) -> Iterator[Finding]:
    gpus = [f"{count} x {name}" for name, count in collections.Counter(facts.gpus).items()]
    versions = [f"{name} {version}" for name, version in facts.versions.items()]
    yield Finding("ok", host, ", ".join([f"{facts.cores} cores", *(gpus or ["no GPU"]), *versions]))
    limits = "in /etc/security/limits.conf, or in the unit of the service that starts ranks"
    needed_files = max(_MIN_OPEN_FILES, 16 * slots)
    checks = [
        (
            0 <= facts.open_files < needed_files,
            f"a process may open only {facts.open_files} files",
            f"raise nofile to {needed_files} or more {limits}",
        ),
        (
            facts.rdma and facts.locked_bytes != resource.RLIM_INFINITY,
            f"RDMA needs locked memory, which is limited to {facts.locked_bytes >> 10} KiB",
            f"set memlock to unlimited {limits}",
        ),
        (slots > facts.cores, f"{slots} slots share {facts.cores} cores", "give it fewer slots"),
        (
            0 < len(facts.gpus) < slots,
            f"{slots} slots share {len(facts.gpus)} GPUs",
            "give it one slot for each GPU, unless ranks are meant to share",
        ),
        (
            facts.gpu_error,
            f"nvidia-smi fails: {facts.gpu_error}",
            "reinstall the NVIDIA driver, and reboot if it has been upgraded",
        ),
        (
            facts.gpus and not facts.nccl,
            "NCCL is missing, so GPU tensors will cross between hosts through host memory",
            "install libnccl2, or NVIDIA's nccl wheel",
        ),
        (skew > _CLOCK_SECONDS, f"its clock is {skew:.0f} s or more off", "run NTP on every host"),
        (
            not facts.has_folder,
            "it lacks the working directory, so ranks will start in the home folder",
            "create that folder there, or give the program's whole path",
        ),
    ]
    for package, version in facts.versions.items():
        oldest = frameworks.OLDEST.get(package.partition("-")[0], ())
        remedy = f"install version {'.'.join(map(str, oldest))} or a later one"
        checks.append((release(version) < oldest, f"hvd would refuse {package} {version}", remedy))
    yield from (Finding("warning", host, text, remedy) for found, text, remedy in checks if found)


def _odd_ones(what: str, values: Mapping[str, object], remedy: str) -> Iterator[Finding]:
    [(usual, _)] = collections.Counter(values.values()).most_common(1)
    example = next(host for host, value in values.items() if value == usual)
    for host, value in values.items():
        if value != usual:
            yield Finding("warning", host, f"{what} is {value}, but {usual} on {example}", remedy)


def compare_hosts(facts: Mapping[str, probes.Facts]) -> Iterator[Finding]:
    for name in sorted({name for each in facts.values() for name in each.versions}):
        versions = {host: each.versions.get(name, "missing") for host, each in facts.items()}
        yield from _odd_ones(name, versions, "install the same version on every host")


def _describe_transport(facts: probes.Facts) -> str:
    if facts.transport.name == "fabric":
        return f"libfabric ({facts.fabric.provider} on {facts.fabric.device})"
    return _TRANSPORTS.get(facts.transport.name, facts.transport.name)


def find_idle_rdma(facts: Mapping[str, probes.Facts]) -> Iterator[Finding]:
    for host, own in facts.items():
        name, fabric = own.transport.name, own.fabric
        carrier = fabric.provider.partition(";")[0] if name == "fabric" else name
        uses_tcp = carrier in ("gloo", "tcp", "net", "sockets")
        if len(facts) == 1 or not uses_tcp or not own.transport.rdma_devices:
            continue
        if own.transport.encrypts:
            continue  # Only TCP can be encrypted.
        if fabric.is_rdma:
            remedy = f"set HVD_TRANSPORT=fabric, which would use {fabric.device}"
        elif fabric.provider:
            remedy = "unset FI_PROVIDER, and set HVD_TRANSPORT=fabric"
        else:
            remedy = f"{fabric.error}. Then set HVD_TRANSPORT=fabric"
        devices = ", ".join(own.transport.rdma_devices)
        text = f"CPU tensors would cross over TCP, while RDMA ({devices}) is idle"
        yield Finding("warning", host, text, remedy)


def _report_speed(speed: probes.Speed, transport: str) -> Finding:
    small = f"{speed.small_seconds * 1e6:.0f} us for {speed.small_bytes >> 10} KiB"
    large = f"{_gbit(speed.bits_sent)} from each host for {speed.large_bytes / 2**20:g} MiB"
    return Finding("ok", "all", f"an allreduce over {transport} takes {small}, and sends {large}")


def judge_links(links: Mapping[str, probes.Links]) -> Iterator[Finding]:
    hosts = list(links)
    speeds = [each.bits_to_next for each in links.values() if each.bits_to_next]
    for rank, (host, own) in enumerate(links.items()):
        for other, reason in own.unreached.items():
            yield Finding("error", host, f"it can't reach {hosts[other]} ({reason})", _OPEN_PORTS)
        if not own.sum_is_right:
            yield Finding("error", host, "an allreduce gave a wrong sum", "test its memory")
        if not own.bits_to_next:
            continue
        following = hosts[(rank + 1) % len(hosts)]
        text = f"{_gbit(own.bits_to_next)} to {following}, from {own.interface} ({own.address})"
        usual = statistics.median_high(speeds)
        if own.bits_to_next < usual / 3:
            remedy = f"check its cable, switch port and load, and `ethtool {own.interface}`"
            yield Finding("warning", host, f"only {text}; others send {_gbit(usual)}", remedy)
        elif own.rated_bits and own.rated_bits <= 10**9:
            remedy = "if the hosts have a faster network, name it with --network-interface"
            yield Finding("warning", host, f"{text}, a link of {_gbit(own.rated_bits)}", remedy)
        else:
            yield Finding("ok", host, text)
    if mtus := {host: own.mtu for host, own in links.items() if own.mtu}:
        yield from _odd_ones("the MTU", mtus, "set one MTU on all hosts: ip link set NAME mtu N")


def _try_job(hosts: list[str], flags: list[str], transport: str) -> Iterator[Finding]:
    listing = "--hosts=" + ",".join(f"{host} 1" for host in hosts)
    try:
        links = launch(probes.try_links, (), None, [*flags, listing], quiet=True)
    except JobFailed as failure:
        yield Finding("error", "all", f"a trial job failed: {failure}", _OPEN_PORTS)
        return
    yield Finding("ok", "all", f"a trial job ran on {len(hosts)} of the hosts")
    if links[0].speed:
        yield _report_speed(links[0].speed, transport)
    yield from judge_links(dict(zip(hosts, links, strict=True)))


def diagnose(slots: Mapping[str, int], flags: list[str]) -> Iterator[Finding]:
    healthy = {}
    with ThreadPoolExecutor(_PARALLEL_HOSTS) as pool:
        examined = pool.map(lambda host: _examine(host, slots[host], flags), slots)
        for host, (facts, findings) in zip(slots, examined, strict=True):
            yield from findings
            if facts:
                healthy[host] = facts
    if healthy:
        yield from compare_hosts(healthy)
        yield from find_idle_rdma(healthy)
        yield from _try_job(list(healthy), flags, _describe_transport(next(iter(healthy.values()))))


def main() -> int:
    parser = argparse.ArgumentParser(
        "hvdctl doctor",
        description="Checks hosts: by default the allocation's, or this machine.",
        epilog="The flags are hvdrun's; see hvdrun --help.",
    )
    hosts, _ = host_flags.parse(parser)
    counts: collections.Counter[str] = collections.Counter()
    for finding in diagnose(hosts.slots, hosts.flags):
        counts[finding.severity] += 1
        text = f"{finding.host}: {finding.text}" + f"\nTo mend: {finding.remedy}." * bool(
            finding.remedy
        )
        print(f"{finding.severity:<9}{textwrap.indent(text, ' ' * 9).lstrip()}", flush=True)
    print(f"errors: {counts['error']}, warnings: {counts['warning']}")
    return int(counts["error"] > 0)


if __name__ == "__main__":
    sys.exit(main())
