"""Measures hvd beside its peers, and holds the results against their targets."""

import argparse
from pathlib import Path

import between_hosts
import every_kind
import one_host
import recovery
import scale
import sharding
from report import HERE, print_table

import faults
import tuning

BENCHMARKS = {
    "allreduce": one_host.allreduce,
    "collectives": every_kind.collectives,
    "transports": every_kind.transports,
    "growth": one_host.growth,
    "train": one_host.train,
    "train-backend": one_host.train_backend,
    "train-fast-link": one_host.train_fast_link,
    "tensorflow": one_host.tensorflow,
    "resources": one_host.resources,
    "faults": faults.faults,
    "guards": recovery.guards,
    "commits": recovery.commits,
    "kills": recovery.throughput,
    "hosts": between_hosts.allreduce,
    "hosts-train": between_hosts.train,
    "sharded": sharding.steps,
    "sharded-fused": sharding.fused_steps,
    "sharded-memory": sharding.memory,
    "hosts-sharded": sharding.between_hosts,
    "finetune": sharding.finetune,
    "agents": scale.agents,
    "simulation": scale.simulation,
    "model": scale.model,
    "compression": tuning.compression,
    "timeline": tuning.timeline,
    "autotune": tuning.autotune,
}
PEERS = ["gloo", "mpi", "limit"]


def parse_options():
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog="\n".join(f"  {name:<17}{run.__doc__}" for name, run in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help="see below; by default all")
    parser.add_argument("--ranks", type=int, default=2, help="the targets are set for 2")
    parser.add_argument(
        "--runs", type=int, default=3, help="the best of so many is kept, where times are short"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="for allreduce")
    parser.add_argument(
        "--plots",
        nargs="?",
        type=Path,
        const=HERE.parent / "docs/plots",
        metavar="FOLDER",
        help="draw the results, by default into docs/plots",
    )
    parser.add_argument(
        "--models", nargs="+", choices=one_host.MODELS, default=one_host.MODELS, help="for train*"
    )
    parser.add_argument("--steps", type=int, help="for train*: how many of each model are timed")
    every_kind.add_options(parser)
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(BENCHMARKS)}")
    if min(options.ranks, options.runs) < 1:
        parser.error("--ranks and --runs must be at least 1")
    return options


def main():
    options = parse_options()
    targets = [each for name in options.names or BENCHMARKS for each in BENCHMARKS[name](options)]
    if targets:
        print_table(["target", "measured", "goal", ""], [target.row() for target in targets])


if __name__ == "__main__":
    main()
