"""Trains a convolutional network on scikit-learn's handwritten digits.

    hvdrun -np 2 python examples/pytorch_digits.py

The numbered comments mark all that makes it distributed.
"""

import argparse
import math
import sys
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import horovod.torch as hvd


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--warmup-epochs", type=float, default=2)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.02, help="the learning rate for one rank")
    parser.add_argument("--no-cuda", action="store_true", help="stay on the CPU")
    return parser.parse_args()


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    everything = TensorDataset(images, torch.tensor(digits.target))
    train, test = train_test_split(
        range(len(images)), test_size=0.2, stratify=digits.target, random_state=0
    )
    return TensorDataset(*everything[train]), TensorDataset(*everything[test])


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        hvd.SyncBatchNorm(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        hvd.SyncBatchNorm(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32 * 4 * 4, 10),
    )


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset, device: torch.device) -> float:
    """Each rank tests its share of the images, and all get the overall accuracy."""
    images, labels = (part.to(device) for part in data[hvd.rank() :: hvd.size()])
    correct = (model.eval()(images).argmax(1) == labels).sum()
    return hvd.allreduce(correct, name="correct", op=hvd.Sum).item() / len(data)


def main() -> None:
    options = parse_options()
    # 1. Join the job, and pick a GPU by the local rank.
    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available() and not options.no_cuda:
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())

    # 2. Give each rank its own part of the data.
    train_data, test_data = load_data()
    sampler = DistributedSampler(train_data, num_replicas=hvd.size(), rank=hvd.rank())
    loader = DataLoader(train_data, options.batch_size, sampler=sampler)

    # 3. Scale the learning rate with the total batch, and wrap the optimizer.
    model = build_model().to(device)
    optimizer = torch.optim.SGD(
        model.parameters(), options.lr * hvd.size(), momentum=0.9, weight_decay=5e-4
    )
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

    # 4. Start all ranks from the same weights.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    steps, warmup_steps = options.epochs * len(loader), options.warmup_epochs * len(loader)

    def rate(step: int) -> float:
        """Rises from one rank's rate to the scaled one, then falls along a cosine."""
        if step < warmup_steps:
            return (1 + (hvd.size() - 1) * step / warmup_steps) / hvd.size()
        return (1 + math.cos(math.pi * (step - warmup_steps) / max(steps - warmup_steps, 1))) / 2

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    started = time.perf_counter()
    with tqdm(
        total=steps, unit="step", mininterval=0.5, file=sys.stdout, disable=hvd.rank() != 0
    ) as progress:
        for epoch in range(options.epochs):
            sampler.set_epoch(epoch)
            model.train()
            total = torch.zeros((), device=device)
            for images, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                loss.backward()
                optimizer.step()
                scheduler.step()
                total += loss.detach()
                progress.update()
            mean_loss = hvd.allreduce(total / len(loader), name="loss").item()
            progress.set_postfix(epoch=epoch + 1, loss=f"{mean_loss:.3f}", refresh=False)

    result = accuracy(model, test_data, device)
    if hvd.rank() == 0:
        seconds = time.perf_counter() - started
        print(f"trained on {hvd.size()} ranks ({device.type}) in {seconds:.1f} s")
        print(f"held-out accuracy: {result:.1%} of {len(test_data)} digits")


if __name__ == "__main__":
    main()
