"""How an agent's work grows with the number of hosts."""

import math
import sys

import scaling_model
from between_hosts import slow_cluster, under_hvdrun, wire_time
from report import HERE, Target, duration, json_of, output_of, print_table

REAL_HOSTS = [4, 16, 32, 64]
SIMULATED_HOSTS = [16, 64, 256, 1024, 4096]
RANKS_PER_HOST, LATENCY_MICROSECONDS = 8, 25


def nanoseconds(value):
    return duration(value / 1000)


def kib(value):
    return f"{value / 1024:.3g} KiB" if value < 1023 << 10 else f"{value / 2**20:.3g} MiB"


def logarithm(few, many):
    return math.log(many) / math.log(few)


def report(title, results, rows):
    """A row is a key, a label, a format and how fast it may grow over the last three columns."""
    table = [
        [label, *(show(each[key]) for each in results.values())] for key, label, show, _ in rows
    ]
    print_table([title, *results], table)
    few, *_, many = list(results)[-3:]
    return [
        Target(
            f"{label}: growth from {few} to {many} {title}",
            results[many][key] / results[few][key],
            at_most=round(growth(few, many), 2),
        )
        for key, label, _, growth in rows
        if growth
    ]


def agents(options):
    """Up to 64 real agents on this machine, each with one rank."""
    results = {}
    for count in REAL_HOSTS:
        hosts = ",".join(f"127.0.0.{number + 1}:1" for number in range(count))
        results[count] = json_of("hvdrun", "-H", hosts, sys.executable, HERE / "agents.py")
    rows = [
        ("connections", "TCP connections", str, logarithm),
        ("memory_mib", "memory", "{:.1f} MiB".format, logarithm),
        ("start_cpu_ms", "processor time to start", "{:.0f} ms".format, logarithm),
        ("barrier_cpu_us", "processor time to negotiate", duration, logarithm),
        ("1KiB_cpu_us", "processor time for 1 KiB", duration, logarithm),
        ("1KiB_us", "elapsed time for 1 KiB", duration, None),
    ]
    return report("hosts", results, rows)


def simulate(hosts, ranks, latency):
    output_of("bazel", "build", "//benchmarks:simulate")
    return json_of(HERE.parent / "bazel-bin/benchmarks/simulate", hosts, ranks, latency)


def simulation(options):
    """The real state machines at up to 4,096 simulated hosts of 8 ranks."""
    results = {n: simulate(n, RANKS_PER_HOST, LATENCY_MICROSECONDS) for n in SIMULATED_HOSTS}
    rows = [
        ("tree_links", "links in the tree", str, logarithm),
        ("gloo_peers", "Gloo peers", str, logarithm),
        ("negotiation_messages", "messages to negotiate", str, logarithm),
        ("negotiation_bytes", "bytes to negotiate", str, logarithm),
        ("negotiation_ns", "time to negotiate", nanoseconds, logarithm),
        ("small_messages", "messages for 1 KiB", str, logarithm),
        # The two-dimensional ring takes n - 1 steps along a side of n hosts.
        ("chunk_messages", "messages for 2 MiB", str, lambda a, b: (b**0.5 - 1) / (a**0.5 - 1)),
        ("chunk_bytes", "bytes sent for 2 MiB", kib, logarithm),
        ("negotiator_memory_bytes", "memory of the negotiator", kib, logarithm),
        ("roster_bytes", "the roster, as received", kib, logarithm),
        ("roster_reading_ns", "processor time to read it", nanoseconds, None),
        ("roster_memory_bytes", "the roster, in memory", kib, logarithm),
        ("agent_start_ns", "processor time to start", nanoseconds, logarithm),
        ("rendezvous_ns", "the rendezvous: time to form", nanoseconds, logarithm),
        ("elastic_rendezvous_ns", "the same for an elastic job", nanoseconds, logarithm),
    ]
    return report("simulated hosts", results, rows)


def model(options):
    """A model of the scaling efficiency on 512 GPUs, fed with measured costs."""
    with slow_cluster((1, 1)) as cluster:
        measured = under_hvdrun(cluster, (1, 1), "agents.py", 64 << 20)
    hop = math.ceil(measured["barrier_us"] / 2)  # A barrier goes to the root and back.
    simulated = simulate(scaling_model.HOSTS, scaling_model.GPUS_PER_HOST, hop)
    costs = scaling_model.Costs(
        wire_share=wire_time("65536KiB", 2) / measured["large_us"],
        hop=hop / 1e6,
        negotiation=simulated["negotiation_ns"] / 1e9,
    )
    rows = [
        [
            name,
            *(f"{scaling_model.efficiency(name, costs, overlap):.0%}" for overlap in (False, True)),
        ]
        for name in scaling_model.IMAGES_PER_SECOND
    ]
    print(costs, end="\n\n")
    print_table(["modelled efficiency", "after backward", "overlapping backward"], rows)
    return []
