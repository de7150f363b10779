"""hvd on one GPU, beside PyTorch. Needs only the installed wheel, PyTorch and torchvision.

python benchmarks/gpu.py [--mps] [kernels] [forced] [hosts] [shared]
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from report import Target, json_of, print_table
from torchvision.models import resnet50

import horovod.torch as hvd

MIB = 1 << 20
Step = Callable[[], object]


def start():
    hvd.init()
    torch.cuda.set_device(0)
    torch.backends.cudnn.benchmark = True


def start_pytorch_group(backend: str) -> None:
    # NCCL accepts two ranks on one GPU only if they seem to be on two hosts.
    os.environ |= {"NCCL_HOSTID": f"pytorch{hvd.rank()}", "GLOO_SOCKET_IFNAME": "lo"}
    torch.distributed.init_process_group(
        backend, f"file://{os.environ['MEETING_FILE']}", rank=hvd.rank(), world_size=hvd.size()
    )


def milliseconds(steps: dict[str, Step], rounds: int, repeats: int) -> dict[str, float]:
    """The median time of each step. They take turns, so that drift affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            step()
            torch.cuda.synchronize()
            hvd.barrier()
            began = time.perf_counter()
            for _ in range(repeats):
                step()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - began) * 1000 / repeats)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def make_model(name: str):
    if name == "ResNet-50":
        images = torch.randn(256, 3, 224, 224, device="cuda")
        layout = {"memory_format": torch.channels_last}
        return resnet50().cuda().to(**layout), images.to(**layout)
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    return model.cuda().bfloat16(), torch.randn(32, 512, 1024, device="cuda").bfloat16()


def training_step(name: str, way: str) -> Step:
    model, batch = make_model(name)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    if way == "hvd":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(prefix=name))
    if way == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=name == "ResNet-50"):
            loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def compare_training(peer: str) -> dict:
    return {
        name: milliseconds({way: training_step(name, way) for way in (peer, "hvd")}, 5, 5)
        for name in ("ResNet-50", "Transformer")
    }


def device_microseconds(step: Step, kernel: str) -> list[float]:
    """The median time of each of a step's kernels whose name has that word."""
    repeats = 10
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            step()
            torch.cuda.synchronize()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    times = [event.device_time for event in events if kernel in event.name]
    each = len(times) // repeats
    return [statistics.median(times[index::each]) for index in range(each)]


def kernels_rank() -> dict:
    first = torch.ones(1, device="cuda")
    free = torch.cuda.mem_get_info()[0]
    hvd.allreduce_(torch.ones(25 * MIB, device="cuda")).sum().item()
    torch.cuda.empty_cache()
    result = {"agent_mib": (free - torch.cuda.mem_get_info()[0]) / MIB}
    gradients = [torch.ones_like(each, device="cuda") for each in resnet50().parameters()]
    whole = first.repeat(sum(each.numel() for each in gradients))
    spare = torch.empty_like(whole)
    for name, tensors in {"one tensor": [whole], "161 tensors": gradients}.items():
        (copy,) = device_microseconds(lambda: spare.copy_(whole), "Memcpy")
        pack, unpack = device_microseconds(
            lambda tensors=tensors: hvd.grouped_allreduce_(tensors, postscale_factor=0.5),
            "hvd_move",
        )
        result[name] = {"copy": copy, "pack": pack, "unpack": unpack}
    return result


def forced_rank() -> dict:
    return compare_training("alone")


def hosts_rank() -> dict:
    start_pytorch_group("nccl")
    return compare_training("ddp")


def shared_rank() -> dict:
    start_pytorch_group("gloo")
    tensor = torch.zeros(25 * MIB // 4, device="cuda")
    steps = {
        "gloo": lambda: torch.distributed.all_reduce(tensor),
        "hvd": lambda: (hvd.allreduce_(tensor, name="x", op=hvd.Sum), torch.cuda.synchronize()),
    }
    return milliseconds(steps, 5, 10)


def launch(name: str, hosts: str, flags: list[str], **env: str) -> dict:
    ranks = sum(int(host[-1]) for host in hosts.split(","))
    command = ["hvdrun", "-np", ranks, "-H", hosts, *flags, sys.executable, __file__]
    with tempfile.TemporaryDirectory() as folder:
        env |= {"MEETING_FILE": f"{folder}/meeting", "NCCL_SOCKET_IFNAME": "lo"}
        result = json_of(*command, "--as-rank", name, **env)
    print(name, json.dumps(result), flush=True)
    return result


def kernels(flags: list[str]) -> list[Target]:
    result = launch("kernels", "localhost:1", flags, HVD_FORCE_EXCHANGE="1")
    return [Target("the agent's MiB of the GPU", result.pop("agent_mib"), at_most=1024)] + [
        Target(f"{name}: {stage} / copy bandwidth", times["copy"] / times[stage], at_least=0.8)
        for name, times in result.items()
        for stage in ("pack", "unpack")
    ]


def forced(flags: list[str]) -> list[Target]:
    return [
        Target(f"{name}: one rank / no hvd", times["hvd"] / times["alone"], at_most=1.03)
        for name, times in launch("forced", "localhost:1", flags, HVD_FORCE_EXCHANGE="1").items()
    ]


def hosts(flags: list[str]) -> list[Target]:
    return [
        Target(f"{name}: two hosts / DDP on NCCL", times["hvd"] / times["ddp"], at_most=1.05)
        for name, times in launch("hosts", "localhost:1,127.0.0.1:1", flags).items()
    ]


def shared(flags: list[str]) -> list[Target]:
    times = launch("shared", "localhost:2", flags)
    return [Target("25 MiB on one host: Gloo / hvd", times["gloo"] / times["hvd"], at_least=10)]


BENCHMARKS = {each.__name__: each for each in (kernels, forced, hosts, shared)}
AS_RANK = {
    "kernels": kernels_rank,
    "forced": forced_rank,
    "hosts": hosts_rank,
    "shared": shared_rank,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=", ".join(BENCHMARKS))
    parser.add_argument("--mps", action="store_true", help="run every job with hvdrun --mps")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(BENCHMARKS)}")
    if options.as_rank:
        start()
        print(json.dumps(AS_RANK[options.as_rank]()))
        return
    flags = ["--mps"] if options.mps else []
    targets = [each for name in options.names or BENCHMARKS for each in BENCHMARKS[name](flags)]
    print_table(["target", "measured", "goal", ""], [target.row() for target in targets])


if __name__ == "__main__":
    main()
