"""Times every kind of collective through one library, so that all are measured on the same work.

    hvdrun -np 2 python collectives.py horovod     # this project, through its Horovod API
    hvdrun -np 2 python collectives.py backend     # this project, through torch.distributed
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 collectives.py gloo
    mpirun -np 2 python collectives.py mpi

For two hosts on an unlimited link, give hvdrun `-H localhost:1,127.0.0.1:1`. A size is that of the
larger of a rank's input and output. Every library allocates its result inside the timed call where
the Horovod API does. Only the kind `named` gives a name. Each result is checked. Rank 0 prints one
JSON line: for each case, the slowest rank's median time in microseconds.
"""

import argparse
import atexit
import json
import statistics
import sys
import time

import torch

WARMUP = 3


def horovod():
    import horovod.torch as hvd

    hvd.init()
    calls = {
        "allreduce": lambda t: hvd.allreduce_(t, op=hvd.Sum),
        "named": lambda t: hvd.allreduce_(t, name="named", op=hvd.Sum),
        "broadcast": lambda t: hvd.broadcast_(t, 0),
        "allgather": hvd.allgather,
        "reducescatter": lambda t: hvd.reducescatter(t, op=hvd.Sum),
        "alltoall": hvd.alltoall,
    }
    return hvd.rank(), hvd.size(), calls


def distributed(backend):
    import torch.distributed as dist

    if backend == "hvd":
        import horovod.torch  # noqa: F401
    dist.init_process_group(backend)
    atexit.register(dist.destroy_process_group)  # Or Gloo's threads may abort the process.
    rank, size = dist.get_rank(), dist.get_world_size()

    def in_place(call):
        return lambda t: (call(t), t)[1]

    def into(call, scale):
        return lambda t: (out := torch.empty(int(len(t) * scale)), call(out, t))[0]

    def round_trip(t):
        if rank == 0:
            dist.send(t, size - 1), dist.recv(t, size - 1)
        elif rank == size - 1:
            dist.recv(t, 0), dist.send(t, 0)
        return t

    calls = {
        "allreduce": in_place(dist.all_reduce),
        "broadcast": in_place(lambda t: dist.broadcast(t, 0)),
        "allgather": into(dist.all_gather_into_tensor, size),
        "reducescatter": into(dist.reduce_scatter_tensor, 1 / size),
        "alltoall": into(dist.all_to_all_single, 1),
    }
    return rank, size, calls | ({"roundtrip": round_trip} if size > 1 else {})


def mpi():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank, size = world.rank, world.size

    def into(call, scale):
        return lambda t: (out := torch.empty(int(len(t) * scale)), call(t.numpy(), out.numpy()))[0]

    def round_trip(t):
        if rank == 0:
            world.Send(t.numpy(), size - 1), world.Recv(t.numpy(), size - 1)
        elif rank == size - 1:
            world.Recv(t.numpy(), 0), world.Send(t.numpy(), 0)
        return t

    calls = {
        "allreduce": lambda t: (world.Allreduce(MPI.IN_PLACE, t.numpy()), t)[1],
        "broadcast": lambda t: (world.Bcast(t.numpy(), 0), t)[1],
        "allgather": into(world.Allgather, size),
        "reducescatter": into(world.Reduce_scatter_block, 1 / size),
        "alltoall": into(world.Alltoall, 1),
    }
    return rank, size, calls | ({"roundtrip": round_trip} if size > 1 else {})


LIBRARIES = {
    "horovod": horovod,
    "backend": lambda: distributed("hvd"),
    "gloo": lambda: distributed("gloo"),
    "mpi": mpi,
}


def expected(kind, inputs, rank):
    size = len(inputs)
    return {
        "allreduce": lambda: sum(inputs),
        "named": lambda: sum(inputs),
        "broadcast": lambda: inputs[0],
        "allgather": lambda: torch.cat(inputs),
        "reducescatter": lambda: sum(inputs).chunk(size)[rank],
        "alltoall": lambda: torch.cat([t.chunk(size)[rank] for t in inputs]),
        "roundtrip": lambda: inputs[0 if rank == size - 1 else rank],
    }[kind]()


def median_us(kind, kib, rank, size, calls):
    call, allreduce, gate = calls[kind], calls["allreduce"], torch.zeros(2)
    length = kib * 256 // size * (1 if kind == "allgather" else size)
    pattern = torch.randint(1, 100, (length,), generator=torch.Generator().manual_seed(0)).float()
    tensor, times = torch.empty(length), []
    for turn in range(WARMUP + (100 if kib <= 1024 else 15)):
        torch.mul(pattern, rank + 1 + turn, out=tensor)
        allreduce(gate)
        start = time.perf_counter()
        output = call(tensor)
        times.append(time.perf_counter() - start)
    inputs = [pattern * (each + 1 + turn) for each in range(size)]
    if not torch.equal(output, expected(kind, inputs, rank)):
        sys.exit(f"rank {rank}: wrong {kind}")
    medians = torch.zeros(size)
    medians[rank] = statistics.median(times[WARMUP:]) * 1e6
    return round(allreduce(medians).max().item(), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--kinds", nargs="+", help="by default all that the library has")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 1024, 16384], metavar="KIB")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rank, size, calls = LIBRARIES[options.library]()
    result = {"library": options.library, "ranks": size}
    for kind in calls:
        if options.kinds is None or kind in options.kinds:
            for kib in options.sizes:
                result[f"{kind} {kib}KiB"] = median_us(kind, kib, rank, size, calls)
    if rank == 0:
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
