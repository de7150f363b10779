"""Runs a real elastic job on hosts in network namespaces, and injects random faults. Needs root.

It fails on a hang, a wrong sum, a replica that differs, a lost commit, durable or not, or a process
left behind.
"""

import argparse
import collections
import contextlib
import math
import os
import random
import re
import signal
import statistics
import time
from pathlib import Path

from chaos_history import History

from harness import Cluster, start
from harness.job import command_line
from horovod.common.durable import commits
from horovod.common.durable.packing import Unpickler

WORKER = Path(__file__).with_name("chaos_worker.py")
SILENCE_SECONDS = 3
STALL_SECONDS = 4
HANG_SECONDS = 90
FLAGS = [
    *("--min-np", 1, "--blacklist-cooldown-range", 1, 1, "--elastic-timeout", 2 * STALL_SECONDS),
    *("--stall-check-warning-time-seconds", 2),
    *("--stall-check-shutdown-time-seconds", STALL_SECONDS),
    *("--state-interval", 0.2, "--evict-stragglers"),
]
# Each start of hvdrun draws one of these.
RECOVERIES = [
    [],
    ["--max-restarts", 3],
    ["--max-restarts", 1000],
    ["--max-restarts", 1000, "--spares", 1],
]
SETS_CHANCE = 0.2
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
# These have a round to themselves, and a method that is named after them.
LONE_WEIGHTS = {
    "corrupt a replica": 2,
    "yield a NaN": 2,
    "slow a rank": 0.25,
    "replace all hosts": 0.25,
    "kill a rank of a lone host": 0.25,
    "kill hvdrun": 0.5,
    "kill all ranks": 0.5,
    "end the time": 0.5,
    "damage a commit": 0.25,
    "raise on rank 1": 0.25,
}
ALL_WEIGHTS = WEIGHTS | LONE_WEIGHTS
CORRUPT, NAN, SLOW = (signal.SIGRTMIN + i for i in range(3))
SECOND_FAULT_CHANCE = 0.25


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def step_of(commit):
    return Unpickler(commit.values, lambda _: None).load()["checkpoint"]["step"]


class Chaos:
    def __init__(self, cluster, seed, report, ddp):
        self._cluster, self._random, self._report = cluster, random.Random(seed), report
        self._ddp = ddp
        self._hosts = {host.name: host for host in cluster.hosts}
        self._slots = {name: 1 + index % 2 for index, name in enumerate(self._hosts)}
        self._absent_until = {}
        self._repairs = []
        self._commits = commits.Commits(cluster.folder / "state")
        self._job = self._listed = None
        self._has_damage = False
        self.counts = collections.Counter()
        self.recoveries = collections.defaultdict(list)

    def run(self, kinds):
        folder, kinds = self._cluster.folder, collections.deque(kinds)
        self._timeout = HANG_SECONDS * (len(kinds) + 2)
        (folder / "log").touch()
        with open(folder / "log") as log, contextlib.ExitStack() as self._jobs:
            self.history = History(log)
            try:
                self._launch()
                while kinds:
                    self._round(kinds)
                (folder / "stop").touch()
                self._check_output(self._job.wait().output)
                self.history.read()
            except AssertionError as error:
                raise AssertionError(self._job.describe(error)) from None
        self._cluster.assert_idle()

    def _launch(self):
        """The same command each time, but for the rules of recovery."""
        self._jobs.close()
        self._absent_until, self._closed_slots = {}, collections.Counter()
        self._list_hosts()
        self._has_sets = self._random.random() < SETS_CHANCE
        flags = [*FLAGS, *self._random.choice(RECOVERIES), "--state-dir", self._commits.folder]
        flags += ["--host-discovery-script", f"cat {self._cluster.folder}/available"]
        flags += ["--elastic-timeout", 60] if self._ddp else []
        env = {"HVD_SILENCE_TIMEOUT_SECONDS": SILENCE_SECONDS, "HVD_STRAGGLER_SECONDS": 3}
        env |= {"CHAOS_SETS": self._has_sets or None, "CHAOS_DDP": self._ddp or None}
        options = {"via": self._cluster.head.enter, "env": self._cluster.env | env}
        options |= {"np": sum(self._slots.values()), "flags": flags, "timeout": self._timeout}
        self._job = self._jobs.enter_context(start(WORKER, self._cluster.folder, **options))
        self._lives = self.history.counts["lives"] + 1
        self._wait_for_progress()

    def _check_output(self, output):
        surprises = re.findall(r".*(?:SIG(?:SEGV|ABRT|BUS|ILL|FPE)|is damaged).*", output)
        assert len(surprises) <= self._has_damage, surprises

    def _round(self, kinds):
        """One fault, sometimes another during its recovery. One host with the state is spared."""
        least = 3 if self._has_sets else 2  # The set needs two ranks.
        self._wait(lambda: len(self._working_hosts()) >= least, "enough hosts")
        hosts = self._working_hosts()
        spared = hosts.pop(self._random.randrange(len(hosts)))
        hosts = hosts[:1] if self._has_sets else hosts
        time.sleep(self._random.uniform(0, 0.1))
        began, done = time.monotonic(), []
        if is_lone := kinds[0] in LONE_WEIGHTS:
            self._note(kinds[0], "alone")
            done.append(kinds.popleft())
            getattr(self, "_" + done[0].lower().replace(" ", "_"))()
        while kinds and kinds[0] in WEIGHTS and not is_lone:
            victim = self._hosts[self._random.choice(hosts)]
            if not self._inject(kinds[0], victim, self._hosts[spared]):
                break
            self._note(kinds[0], victim.name)
            done.append(kinds.popleft())
            if self._random.random() >= SECOND_FAULT_CHANCE:
                break
            time.sleep(self._random.uniform(0, 0.05))
        if not is_lone:
            self._wait_for_progress()
        if len(done) == 1:
            self.recoveries[done[0]].append(self.history.commit["at"] - began)
        if self._repairs:
            while self._repairs:
                self._repairs.pop()()
            self._wait_for_progress()

    def _note(self, kind, where):
        self.counts[kind] += 1
        self._report(f"{self.counts.total()}: {kind} ({where})")

    # Faults that no rank sees as a failure.

    def _pick_member(self, least=1):
        """A rank that will stay, of a job with at least so many."""

        def stayers():
            hosts = self._working_hosts()
            return [pid for pid, host in self.history.members.items() if host in hosts]

        self._wait(lambda: len(stayers()) >= least, f"{least} ranks")
        return self._random.choice(stayers())

    def _corrupt_a_replica(self):
        pid = self._pick_member(least=4)
        self.history.mended.clear()
        send([pid], CORRUPT)
        self._wait(lambda: pid in self.history.mended or not command_line(pid), "a mended replica")
        self._wait_for_progress()

    def _yield_a_nan(self):
        pid = self._pick_member()
        self.history.named.clear()
        send([pid], NAN)
        self._wait(lambda: self.history.named or not command_line(pid), "the NaN's origin")
        assert self.history.named <= {pid}, f"{self.history.named} are named for {pid}'s NaN"
        self._wait_for_progress()

    def _slow_a_rank(self):
        pid = self._pick_member(least=4)
        host = self.history.members[pid]
        send([pid], SLOW)
        self._wait(lambda: not command_line(pid), "the straggler's eviction")
        self._closed_slots[host] += 1
        self._wait_for_progress()

    # Faults in which no host is spared.

    def _keep_only(self, hosts):
        self._absent_until = {name: math.inf for name in self._hosts if name not in hosts}
        self._wait(lambda: set(self.history.members.values()) <= set(hosts), f"only {hosts}")
        self._repairs.append(self._absent_until.clear)

    def _replace_all_hosts(self):
        old = self._working_hosts()[: len(self._hosts) // 2]
        new = [name for name in self._hosts if name not in old]
        self._slots |= {old[0]: 2, new[0]: 2}  # Enough for the process set.
        self._keep_only(old)
        self._keep_only(new)

    def _kill_a_rank_of_a_lone_host(self):
        host = self._random.choice(self._working_hosts())
        self._slots[host] = 3
        self._keep_only([host])
        self._wait(lambda: self._count_on(host) >= 3, "three ranks")
        send([self._pick_member()], signal.SIGKILL)
        self._wait_for_progress()

    def _count_on(self, host):
        return sum(
            it == host and bool(command_line(pid)) for pid, it in self.history.members.items()
        )

    # Faults that end the job.

    def _durable_steps(self):
        """Newest first. The job may be removing the older ones."""
        steps = []
        for place in self._commits.complete().values():
            with contextlib.suppress(OSError, commits.Damaged):
                steps.append(step_of(commits.read(place)))
        return steps

    def _expect_durable(self):
        self.history.least_resumed = self._wait(self._durable_steps, "a durable commit")[0]

    def _has_ended(self):
        """Not by its command line, which is empty during an exec."""
        return not os.path.exists(f"/proc/{self._job.pid}")

    def _await_end(self):
        self._wait(self._has_ended, "the job to end", may_end=True)
        result = self._job.wait(check=False)
        self._check_output(result.output)
        self._has_damage = False
        return result

    def _kill_hvdrun(self):
        self._expect_durable()
        send([self._job.pid], signal.SIGKILL)
        self._await_end()
        self._launch()  # Perhaps before the old ranks have gone.

    def _kill_all_ranks(self):
        self._expect_durable()
        pids = [pid for host in self._hosts.values() for pid in self._workers_on(host)]
        send(pids, signal.SIGSTOP)  # So that none passes the state on meanwhile.
        send(pids, signal.SIGKILL)
        self._lives += 1
        self._wait(
            lambda: self.history.counts["lives"] == self._lives or self._has_ended(),
            "a restart or the end",
            may_end=True,
        )
        if self._has_ended():
            assert self._await_end().returncode == 1
            self._launch()
        self._closed_slots.clear()
        self._wait_for_progress()

    def _end_the_time(self, damages=False):
        self.history.read()
        self.history.least_resumed = self.history.commit["step"]
        send([self._job.pid], signal.SIGTERM)
        assert self._await_end().returncode == 128 + signal.SIGTERM
        if damages and len(steps := self._durable_steps()) > 1:
            self.history.least_resumed, self._has_damage = steps[1], True
            place = next(iter(self._commits.complete().values()))
            file = self._random.choice(sorted(place.iterdir()))
            data = bytearray(file.read_bytes())
            at = self._random.randrange(len(data))
            data[at] ^= 1 << self._random.randrange(8)
            file.write_bytes(self._random.choice([data, data[:at]]))
        self._launch()

    def _damage_a_commit(self):
        self._end_the_time(damages=True)

    def _raise_on_rank_1(self):
        self._expect_durable()
        (bug := self._cluster.folder / "bug").touch()
        result = self._await_end()
        assert (
            result.returncode == 1 and "Bug: on rank 1" in result.stderr.split("the job failed")[-1]
        )
        bug.unlink()
        self._launch()

    def _workers_on(self, host):
        return [pid for pid in host.pids() if str(WORKER) in command_line(pid)]

    def _inject(self, kind, host, spared):
        """Returns whether the host still had what the fault needs."""
        ranks = [pid for pid in self._workers_on(host) if pid in self.history.members]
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
        slots = {name: self._slots[name] + self._closed_slots[name] for name in present}
        if slots == self._listed:
            return
        self._listed = slots
        draft.write_text("".join(f"{name}:{count}\n" for name, count in slots.items()))
        draft.replace(draft.with_name("available"))

    def _wait_for_progress(self):
        """Waits for a commit whose ranks all logged it after this call."""
        since = time.monotonic()
        self._wait(
            lambda: (
                self.history.counts["lives"] == self._lives
                and self.history.commit["at"] > since + 0.02
            ),
            "a commit",
        )

    def _wait(self, condition, what, may_end=False):
        deadline = time.monotonic() + HANG_SECONDS
        while True:
            self.history.read()
            self._list_hosts()
            assert self.history.counts["lives"] <= self._lives, "the job has started again"
            if value := condition():
                return value
            assert may_end or not self._has_ended(), "the job has ended"
            assert time.monotonic() < deadline, f"a hang: waited {HANG_SECONDS} s for {what}"
            time.sleep(0.03)


def run(kinds, seed, host_count, report=print, ddp=False):
    with Cluster(host_count) as cluster:
        chaos = Chaos(cluster, seed, report, ddp)
        chaos.run(kinds)
    return chaos


def main():
    parser = argparse.ArgumentParser(prog="./dev chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--hosts", type=int, default=4, choices=range(3, 33), metavar="N")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--ddp", action="store_true", help="train with DDP, which starts slowly")
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("network namespaces need root")
    print(f"seed {options.seed}")
    kinds = random.Random(options.seed).choices(
        [*ALL_WEIGHTS], [*ALL_WEIGHTS.values()], k=options.faults
    )
    began = time.monotonic()
    chaos = run(kinds, options.seed, options.hosts, ddp=options.ddp)
    print(f"\n{'fault':<28}{'count':>6}  median seconds to the next commit")
    for kind in ALL_WEIGHTS:
        times = chaos.recoveries[kind]
        median = f"{statistics.median(times):.2f}" if times else ""
        print(f"{kind:<28}{chaos.counts[kind]:>6}  {median}")
    totals = ", ".join(f"{count} {what}" for what, count in chaos.history.counts.items())
    print(f"\npassed: {chaos.counts.total()} faults in {time.monotonic() - began:.0f} s: {totals}")


if __name__ == "__main__":
    main()
