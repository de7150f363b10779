"""Trains ResNet-50 on synthetic images, and reports the images per second.

    pip install torchvision
    hvdrun -np 8 python examples/pytorch_resnet50.py

Each rank repeats one random batch, so the loss falls as the network learns it by heart.
"""

import argparse
import time

import torch
from torchvision.models import resnet50

import horovod.torch as hvd


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--warmup-steps", type=int, default=5, help="run first, and not timed")
    parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--lr", type=float, default=0.002, help="the learning rate for one rank")
    parser.add_argument("--float32", action="store_true", help="no bfloat16 autocast on the GPU")
    parser.add_argument("--compression", choices=["none", "fp16", "bf16"], default="none")
    parser.add_argument("--no-cuda", action="store_true", help="stay on the CPU")
    options = parser.parse_args()
    if min(options.steps, options.image_size, options.batch_size - 1) < 1:
        parser.error("--steps and --image-size must be at least 1, and --batch-size at least 2")
    return options


def report(message: str) -> None:
    if hvd.rank() == 0:
        print(message)


def main() -> None:
    options = parse_options()
    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available() and not options.no_cuda:
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    torch.manual_seed(hvd.rank())

    model = resnet50(zero_init_residual=True).to(device, memory_format=torch.channels_last)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), options.lr * hvd.size(), momentum=0.9),
        named_parameters=model.named_parameters(),
        compression=getattr(hvd.Compression, options.compression),
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    images = torch.randn(options.batch_size, 3, options.image_size, options.image_size)
    images = images.to(device, memory_format=torch.channels_last)
    labels = torch.randint(1000, [options.batch_size], device=device)
    mixed = device.type == "cuda" and not options.float32

    def train(steps: int) -> float:
        """Returns the last loss, averaged over the ranks, once the device has caught up."""
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        return hvd.allreduce(loss.detach(), name="loss").item()

    report(f"loss after warm-up: {train(max(options.warmup_steps, 1)):.3f}")
    started = time.perf_counter()
    loss = train(options.steps)
    rate = options.steps * options.batch_size * hvd.size() / (time.perf_counter() - started)
    report(f"loss after {options.steps} more steps: {loss:.3f}")
    report(f"{rate:.1f} images/s on {hvd.size()} ranks ({device.type})")


if __name__ == "__main__":
    main()
