"""Follows the log of chaos_worker.py, and checks it."""

import collections
import json


class History:
    """A life is one start of the whole job. Within it, no commit may be lost."""

    def __init__(self, file):
        self._file, self._partial = file, ""
        self._saved = collections.defaultdict(set)  # By step: all that any rank was to commit.
        self._corrupt = set()  # The digests of replicas that were corrupted on purpose.
        self._jobs = []
        self._digests = {}  # By step, of the commits that have returned on some rank.
        self.least_resumed = 0  # What the next life must have, set by whoever ends this one.
        self.counts = collections.Counter()
        self.mended = set()  # The pids that have taken rank 0's state since theirs was corrupted.
        self.named = set()  # The pids that have named themselves as the origin of a NaN.
        self._begin_life()

    def _begin_life(self):
        self._last_step = collections.Counter()  # Of the commits, by generation.
        self._starts = {}
        self._committers = collections.defaultdict(dict)
        self.commit = {"at": 0, "step": -1, "generation": 0}  # The last that all ranks have made.
        self.members = {}  # The hosts of its pids.

    def read(self):
        *lines, self._partial = (self._partial + self._file.read()).split("\n")
        for entry in map(json.loads, lines):
            assert entry["event"] != "error", entry["text"]
            if entry["job"] not in self._jobs:
                self._on_life(entry)
            assert entry["job"] == self._jobs[-1], f"{entry} is from a job that was succeeded"
            getattr(self, f"_on_{entry['event']}")(entry)

    def _on_life(self, entry):
        step = entry["step"]
        assert step >= self.least_resumed, f"{entry} has lost the durable {self.least_resumed}"
        is_known = not self._jobs or step == 0 or entry["digest"] in self._saved[step]
        assert is_known, f"{entry} has resumed from what was never committed"
        self._jobs.append(entry["job"])
        self._digests = {}
        self._begin_life()
        self.counts["lives"] += 1

    def _on_start(self, entry):
        if entry["corrupt"]:  # A host has only left, so there was no sync().
            return
        generation, step, digest = entry["generation"], entry["step"], entry["digest"]
        self.counts["generations"] += generation not in self._starts
        first = self._starts.setdefault(generation, entry)
        assert (step, digest) == (first["step"], first["digest"]), f"{entry} differs from {first}"
        earlier = [last for number, last in self._last_step.items() if number < generation]
        assert step >= max(earlier, default=0), f"{entry} has lost the commit of {max(earlier)}"
        # A change of hosts may send rank 0's state to all before the guard's next check.
        if digest in self._corrupt:
            self.counts["corruptions that spread"] += first is entry
            self._digests[step] = digest
        assert digest == self._digests.get(step, digest), f"{entry} is not what was committed"

    def _on_saving(self, entry):
        self._saved[entry["step"]].add(entry["digest"])
        if entry["corrupt"] and entry["may_spread"]:
            self._corrupt.add(entry["digest"])

    def _on_restore(self, entry):
        step, digest = entry["step"], entry["digest"]
        assert digest == self._digests.get(step, self._starts[entry["generation"]]["digest"]), (
            f"{entry} is not the last good commit"
        )

    def _on_mended(self, entry):
        self.mended.add(entry["pid"])

    def _on_named(self, entry):
        self.named.add(entry["pid"])

    def _on_commit(self, entry):
        generation, step, digest = entry["generation"], entry["step"], entry["digest"]
        if not entry["corrupt"]:
            known = self._digests.setdefault(step, digest)
            assert digest == known, f"{entry} differs from its peers"
        self._last_step[generation] = max(step, self._last_step[generation])
        for number, first in self._starts.items():
            assert number <= generation or first["step"] >= step, f"{first} has lost {entry}"
        committers = self._committers[step]
        committers[entry["pid"]] = entry
        if len(committers) == entry["size"] and step > self.commit["step"]:
            self.commit = min(self._committers.pop(step).values(), key=lambda each: each["at"])
            self.members = {pid: each["host"] for pid, each in committers.items()}
            self.counts["commits"] += 1
