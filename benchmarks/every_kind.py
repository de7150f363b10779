"""Every kind of collective beside its peers: on one host, and between two on an unlimited link."""

import re

from report import Target, duration, output_of_compiled, print_table, two_hosts, under

COLLECTIVES = ["allreduce", "broadcast", "allgather", "reducescatter", "alltoall"]
KINDS = ["named", *COLLECTIVES, "roundtrip"]
SIZES_KIB = [1, 1024, 16384]
SIDES = {
    "hvd": "hvd",
    "backend": "torch.distributed on hvd",
    "mpi": "Open MPI",
    "hosts": "two hosts: hvd",
    "hosts-gloo": "two hosts: hvd with HVD_TRANSPORT=gloo",
    "hosts-backend": "two hosts: torch.distributed on hvd",
    "gloo": "PyTorch's Gloo (TCP)",
    "limit": "limit_hosts.cc",
}
# Our side, its peer, the kinds, and the most time as a multiple of the peer's at each of SIZES_KIB.
GOALS = [
    ("hvd", "mpi", ["named"], (1, None, None)),
    ("hvd", "mpi", COLLECTIVES, (1.25, 0.8, 0.8)),
    ("backend", "mpi", [*COLLECTIVES, "roundtrip"], (3, 1, 1)),
    ("hosts", "gloo", COLLECTIVES, (0.25, 1, 1)),
    ("hosts", "limit", ["allreduce"], (2.5, 1.2, 1.2)),
]
# Open MPI takes no locks for a program with one thread. Which way of copying is faster depends on
# the case, so it gets the better of the two in each.
MPI_SETTINGS = [
    {"MPI4PY_RC_THREAD_LEVEL": "single", "OMPI_MCA_btl_vader_single_copy_mechanism": mechanism}
    for mechanism in ("cma", "none")
]
# For all sides. Otherwise glibc may map a large result afresh in each call, whose page faults take
# several times as long as the collective.
KEEP_FREED_MEMORY = dict.fromkeys(
    ["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(1 << 30)
)
TRANSPORTS = {
    "Gloo": {"HVD_TRANSPORT": "gloo"},
    "direct TCP": {"HVD_TRANSPORT": "tcp"},
    "direct TCP, encrypted": {"HVD_ENCRYPT": "1"},
    "libfabric's tcp provider": {"HVD_TRANSPORT": "fabric", "FI_PROVIDER": "tcp"},
}


def add_options(parser):
    group = parser.add_argument_group("to run a part of `collectives`")
    group.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    group.add_argument("--sizes", nargs="+", type=int, default=SIZES_KIB, metavar="KIB")
    group.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))


def label(kib):
    return f"{kib} KiB" if kib % 1024 else f"{kib // 1024} MiB"


def measure(side, options):
    """Returns one result for each of the side's settings."""
    if side == "limit":
        times = re.findall(r"(\w+) (\S+) us", output_of_compiled("limit_hosts.cc"))
        return [{f"allreduce {size}": float(time) for size, time in times}]
    launcher, library = {
        "hvd": ("hvdrun", "horovod"),
        "backend": ("hvdrun", "backend"),
        "mpi": ("mpirun", "mpi"),
        "hosts": ("hvdrun", "horovod"),
        "hosts-gloo": ("hvdrun", "horovod"),
        "hosts-backend": ("hvdrun", "backend"),
        "gloo": ("torchrun", "gloo"),
    }[side]
    hosts = two_hosts(options.ranks) if side.startswith("hosts") else None
    arguments = "collectives.py", library, "--kinds", *kinds_of(options), "--sizes", *options.sizes
    return [
        under(launcher, options.ranks, *arguments, hosts=hosts, **KEEP_FREED_MEMORY, **env)
        for env in {"mpi": MPI_SETTINGS, "hosts-gloo": [TRANSPORTS["Gloo"]]}.get(side, [{}])
    ]


def peers_kind(kind):
    """Only hvd knows names."""
    return "allreduce" if kind == "named" else kind


def kinds_of(options):
    return [kind for kind in KINDS if kind in (*options.kinds, *map(peers_kind, options.kinds))]


def collectives(options):
    """Each kind of collective, on one host and between two, beside Open MPI and Gloo."""
    sides = [side for side in SIDES if side in options.sides]
    if options.ranks != 2:
        sides = [side for side in sides if side != "limit"]
    best = {}  # By side, kind and size.
    for _ in range(options.runs):  # The sides take turns, so that all see the same machine.
        for side in sides:
            for result in measure(side, options):
                for kind in kinds_of(options):
                    for kib in options.sizes:
                        if time := result.get(f"{kind} {kib}KiB"):
                            best[side, kind, kib] = min(time, best.get((side, kind, kib), time))

    for kib in options.sizes:
        rows = [
            [SIDES[side]]
            + [
                duration(t) if (t := best.get((side, kind, kib))) else ""
                for kind in kinds_of(options)
            ]
            for side in sides
        ]
        print_table([f"{label(kib)}, {options.ranks} ranks", *kinds_of(options)], rows)
    return [
        Target(
            f"{SIDES[side]}, {kind}, {label(kib)}: time over that of {SIDES[peer]}",
            best[side, kind, kib] / best[peer, peers_kind(kind), kib],
            at_most=goal,
        )
        for side, peer, kinds, goals in GOALS
        for kib, goal in zip(SIZES_KIB, goals, strict=True)
        for kind in kinds
        if goal and (side, kind, kib) in best and (peer, peers_kind(kind), kib) in best
    ]


def transports(options):
    """The processor time for each byte between two hosts, by transport and with encryption."""
    best = {}
    for _ in range(options.runs):
        for name, env in TRANSPORTS.items():
            result = under("hvdrun", 2, "byte_cost.py", hosts=two_hosts(2), **env)
            best[name] = min(result, best.get(name, result), key=lambda each: each["agent"])
    rows = [
        [name, *(f"{x:.2f}" for x in (it["agent"], it["rank"]))]
        + [f"{x:.1f}" for x in (it["gigabits"], 8 / it["agent"])]
        for name, it in best.items()
    ]
    header = [
        "",
        "agent's s/GB",
        "rank's s/GB",
        "Gbit/s here",
        "Gbit/s for each of the agent's cores",
    ]
    print_table(header, rows)
    plain, encrypted = best["direct TCP"], best["direct TCP, encrypted"]
    return [
        Target(
            f"encryption: processor time of {whose}, over that without",
            sum(encrypted[x] for x in parts) / sum(plain[x] for x in parts),
            at_most=1.5,
        )
        for whose, parts in {"the host": ["agent", "rank"], "the agent": ["agent"]}.items()
    ]
