"""Which nodes an elastic job on Ray may use."""

import random
import time

import ray


class RayHostDiscovery:
    """Every live node, by its address, with as many slots as its resources allow."""

    def __init__(self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: float = 1):
        self.use_gpu, self.cpus_per_slot, self.gpus_per_slot = use_gpu, cpus_per_slot, gpus_per_slot

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        needs = {"CPU": self.cpus_per_slot, "GPU": self.gpus_per_slot if self.use_gpu else 0}
        hosts: dict[str, int] = {}
        for node in ray.nodes():
            fits = [node["Resources"].get(name, 0) // need for name, need in needs.items() if need]
            if node["Alive"] and (slots := int(min(fits, default=1))):
                address = node["NodeManagerAddress"]
                hosts[address] = hosts.get(address, 0) + slots
        return hosts


class TestDiscovery(RayHostDiscovery):
    """Drops a node or takes one back at random, so that you can try a program's recovery."""

    __test__ = False  # For pytest, which would take this for a test.

    def __init__(
        self,
        min_hosts: int,
        max_hosts: int,
        change_frequency_s: float,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float = 1,
        verbose: bool = True,
        _graceful: bool = True,
    ):
        super().__init__(use_gpu, cpus_per_slot, gpus_per_slot)
        self._fewest, self._most, self._period = min_hosts, max_hosts, change_frequency_s
        self._verbose = verbose
        self._dropped: set[str] = set()
        self._changed_at = time.monotonic()

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        hosts = super().find_available_hosts_and_slots()
        self._dropped &= set(hosts)
        used = [host for host in hosts if host not in self._dropped]
        self._dropped.update(used[self._most :])
        used = used[: self._most]
        if time.monotonic() - self._changed_at >= self._period:
            self._changed_at = time.monotonic()
            choices = used if len(used) > self._fewest else []
            choices = choices + (sorted(self._dropped) if len(used) < self._most else [])
            if choices:
                self._dropped ^= {host := random.choice(choices)}
                if self._verbose:
                    print(f"hvd: {'dropping' if host in self._dropped else 'adding'} host {host}")
        return {host: slots for host, slots in hosts.items() if host not in self._dropped}
