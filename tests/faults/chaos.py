"""Runs a real elastic job on hosts in network namespaces, and injects random faults. Needs root.

It fails on a hang, a wrong sum, a replica that differs, a lost commit or a process left behind.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import signal
import statistics
import time
from pathlib import Path

from harness import Cluster, start
from harness.job import command_line

WORKER = Path(__file__).with_name("chaos_worker.py")
SILENCE_SECONDS = 3
STALL_SECONDS = 4
HANG_SECONDS = 90
FLAGS = [
    *("--min-np", 1, "--blacklist-cooldown-range", 1, 1, "--elastic-timeout", 2 * STALL_SECONDS),
    *("--stall-check-warning-time-seconds", 2),
    *("--stall-check-shutdown-time-seconds", STALL_SECONDS),
]
# The faults that take seconds to detect are the rarer ones.
WEIGHTS = {
    "kill a rank": 20,
    "kill an agent": 20,
    "kill a host": 6,
    "preempt a host": 6,
    "add a rank": 10,
    "remove a rank": 10,
    "pause a rank": 6,
    "pause an agent": 6,
    "drop packets briefly": 6,
    "stop a rank": 2,
    "stop an agent": 2,
    "cut a host off": 2,
    "cut a host off one way": 2,
    "cut a link": 2,
}
SECOND_FAULT_CHANCE = 0.25


class History:
    """Follows the workers' log, and checks it."""

    def __init__(self, file):
        self._file, self._partial = file, ""
        self._digests = {}  # By step, of the commits that have returned on some rank.
        self._last_step = collections.Counter()  # Of those commits, by generation.
        self._starts = {}
        self._committers = collections.defaultdict(dict)
        self.commit = {"at": 0, "step": 0, "generation": 0}  # The last that all ranks have made.
        self.members = {}  # The hosts of its pids.

    def read(self):
        *lines, self._partial = (self._partial + self._file.read()).split("\n")
        for entry in map(json.loads, lines):
            assert entry["event"] != "error", entry["text"]
            if entry["event"] == "start":
                self._on_start(entry)
            else:
                self._on_commit(entry)

    def _on_start(self, entry):
        generation, step, digest = entry["generation"], entry["step"], entry["digest"]
        first = self._starts.setdefault(generation, entry)
        assert (step, digest) == (first["step"], first["digest"]), f"{entry} differs from {first}"
        earlier = [last for number, last in self._last_step.items() if number < generation]
        assert step >= max(earlier, default=0), f"{entry} has lost the commit of {max(earlier)}"
        assert digest == self._digests.get(step, digest), f"{entry} is not what was committed"

    def _on_commit(self, entry):
        generation, step, digest = entry["generation"], entry["step"], entry["digest"]
        assert digest == self._digests.setdefault(step, digest), f"{entry} differs from its peers"
        self._last_step[generation] = max(step, self._last_step[generation])
        for number, first in self._starts.items():
            assert number <= generation or first["step"] >= step, f"{first} has lost {entry}"
        committers = self._committers[step]
        committers[entry["pid"]] = entry
        if len(committers) == entry["size"] and step > self.commit["step"]:
            self.commit = min(self._committers.pop(step).values(), key=lambda each: each["at"])
            self.members = {pid: each["host"] for pid, each in committers.items()}


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Chaos:
    def __init__(self, cluster, seed, report):
        self._cluster, self._random, self._report = cluster, random.Random(seed), report
        self._hosts = {host.name: host for host in cluster.hosts}
        self._slots = {name: 1 + index % 2 for index, name in enumerate(self._hosts)}
        self._absent_until = {}
        self._repairs = []
        self.counts = collections.Counter()
        self.recoveries = collections.defaultdict(list)

    def run(self, kinds):
        folder, kinds = self._cluster.folder, collections.deque(kinds)
        (folder / "log").touch()
        self._list_hosts()
        options = {
            "np": sum(self._slots.values()),
            "flags": [*FLAGS, "--host-discovery-script", f"cat {folder}/available"],
            "via": self._cluster.head.enter,
            "env": self._cluster.env | {"HVD_SILENCE_TIMEOUT_SECONDS": SILENCE_SECONDS},
            "timeout": HANG_SECONDS * (len(kinds) + 2),
        }
        with open(folder / "log") as log, start(WORKER, folder, **options) as job:
            self._job, self.history = job, History(log)
            try:
                self._wait_for_progress()
                while kinds:
                    self._round(kinds)
                (folder / "stop").touch()
                output = job.wait().output
                self.history.read()
            except AssertionError as error:
                raise AssertionError(job.describe(error)) from None
        self._cluster.assert_idle()
        crashes = re.findall(r".*SIG(?:SEGV|ABRT|BUS|ILL|FPE).*", output)
        assert not crashes, crashes

    def _round(self, kinds):
        """One fault, sometimes another during its recovery. One host with the state is spared."""
        self._wait(lambda: len(self._working_hosts()) > 1, "a second host")
        hosts = self._working_hosts()
        spared = hosts.pop(self._random.randrange(len(hosts)))
        time.sleep(self._random.uniform(0, 0.1))
        began, done = time.monotonic(), []
        while kinds and (not done or self._random.random() < SECOND_FAULT_CHANCE):
            if done:
                time.sleep(self._random.uniform(0, 0.05))
            victim = self._hosts[self._random.choice(hosts)]
            if not self._inject(kinds[0], victim, self._hosts[spared]):
                break
            done.append(kinds.popleft())
            self.counts[done[-1]] += 1
            self._report(f"{self.counts.total()}: {done[-1]} ({victim.name})")
        self._wait_for_progress()
        if len(done) == 1:
            self.recoveries[done[0]].append(self.history.commit["at"] - began)
        while self._repairs:
            self._repairs.pop()()
        self._wait_for_progress()

    def _inject(self, kind, host, spared):
        """Returns whether the host still had what the fault needs."""
        ranks = [pid for pid in host.pids() if str(WORKER) in command_line(pid)]
        ranks = [pid for pid in ranks if pid in self.history.members]
        agents = host.pids("hvd-agent")
        if not ranks or not agents:
            return False
        target = [self._random.choice(ranks)] if kind.endswith("rank") else agents
        match kind:
            case "kill a rank" | "kill an agent":
                send(target, signal.SIGKILL)
            case "kill a host":
                send(host.pids(), signal.SIGKILL)
            case "preempt a host":
                send([*host.pids("hvdrun"), *agents, *ranks], signal.SIGTERM)
                self._absent_until[host.name] = time.monotonic() + 3
            case "add a rank":
                self._slots[host.name] = min(self._slots[host.name] + 1, 3)
            case "remove a rank":
                self._slots[host.name] -= 1
                if self._slots[host.name] == 0:
                    self._slots[host.name] = 1
                    self._absent_until[host.name] = time.monotonic() + 3
            case "pause a rank" | "pause an agent":
                send(target, signal.SIGSTOP)
                time.sleep(self._random.uniform(0, 0.5))
                send(target, signal.SIGCONT)
            case "stop a rank" | "stop an agent":
                send(target, signal.SIGSTOP)
                self._repairs.append(lambda: send(set(target) & set(host.pids()), signal.SIGCONT))
            case "drop packets briefly":
                host.partition()
                time.sleep(self._random.uniform(0, 0.3))
                host.heal()
            case "cut a host off" | "cut a host off one way":
                one_way = self._random.choice(["in", "out"]) if "one way" in kind else None
                host.partition(only=one_way)
                self._repairs.append(host.heal)
            case "cut a link":  # Both still reach the launcher, so neither is the one to blame.
                host.partition(spared)
                time.sleep(self._random.uniform(1, 1.5) * SILENCE_SECONDS)
                host.heal()
        self._list_hosts()
        return True

    def _working_hosts(self):
        """The hosts that hold the state, and that nobody has asked to leave."""
        alive = {host for pid, host in self.history.members.items() if command_line(pid)}
        return sorted(alive - set(self._absent_until))

    def _list_hosts(self):
        for name, until in list(self._absent_until.items()):
            if time.monotonic() > until and name not in self.history.members.values():
                del self._absent_until[name]
        present = [name for name in self._hosts if name not in self._absent_until]
        draft = self._cluster.folder / "draft"
        draft.write_text("".join(f"{name}:{self._slots[name]}\n" for name in present))
        draft.replace(draft.with_name("available"))

    def _wait_for_progress(self):
        """Waits for a commit whose ranks all logged it after this call."""
        since = time.monotonic()
        self._wait(lambda: self.history.commit["at"] > since + 0.02, "a commit")

    def _wait(self, condition, what):
        deadline = time.monotonic() + HANG_SECONDS
        while True:
            self.history.read()
            self._list_hosts()
            if condition():
                return
            assert command_line(self._job.pid), "the job has ended"
            assert time.monotonic() < deadline, f"a hang: waited {HANG_SECONDS} s for {what}"
            time.sleep(0.03)


def run(kinds, seed, host_count, report=print):
    with Cluster(host_count) as cluster:
        chaos = Chaos(cluster, seed, report)
        chaos.run(kinds)
    return chaos


def main():
    parser = argparse.ArgumentParser(prog="./dev chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--hosts", type=int, default=4, choices=range(2, 33), metavar="N")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("network namespaces need root")
    print(f"seed {options.seed}")
    kinds = random.Random(options.seed).choices([*WEIGHTS], [*WEIGHTS.values()], k=options.faults)
    began = time.monotonic()
    chaos = run(kinds, options.seed, options.hosts)
    print(f"\n{'fault':<24}{'count':>6}  median seconds to the next commit")
    for kind in WEIGHTS:
        times = chaos.recoveries[kind]
        median = f"{statistics.median(times):.2f}" if times else ""
        print(f"{kind:<24}{chaos.counts[kind]:>6}  {median}")
    last = chaos.history.commit
    print(
        f"\npassed: {chaos.counts.total()} faults, {last['generation']} generations and "
        f"{last['step']} steps in {time.monotonic() - began:.0f} s"
    )


if __name__ == "__main__":
    main()
