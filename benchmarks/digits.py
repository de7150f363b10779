"""Trains the digits example's network in several ways, and counts the bytes that a host sends.

    hvdrun -np 2 -H a:1,b:1 python digits.py SEEDS METHOD...

A method is `optimizer`, `powersgd` or `diloco`. Rank 0 prints one JSON line: per method, the bytes
that left its network interfaces in one run, and each seed's accuracy on the held-out digits.
"""

import json
import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import horovod.torch as hvd

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import pytorch_digits as example  # noqa: E402

EPOCHS, WARMUP_EPOCHS, BATCH, RATE = 12, 2, 32, 0.02
MATRIX_RANK, LOCAL_STEPS = 2, 20


def sent_bytes():
    rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    return sum(int(row[9]) for row in rows if row[0] != "lo:")


def outer_optimizer(weights):
    """The run has only 14 outer steps, which are too few for the default momentum of 0.9."""
    return torch.optim.SGD(weights, lr=1, momentum=0.5, nesterov=True)


def train(method, seed, train_data):
    torch.manual_seed(seed * hvd.size() + hvd.rank())
    model = example.build_model()
    if method == "diloco":  # DiLoCo's local steps must send nothing.
        for index, layer in enumerate(model):
            if isinstance(layer, hvd.SyncBatchNorm):
                model[index] = nn.BatchNorm2d(layer.num_features)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    rate = RATE if method == "diloco" else RATE * hvd.size()
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4)
    if method == "optimizer":
        optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    powersgd = hvd.PowerSGD(model.parameters(), MATRIX_RANK)
    diloco = hvd.DiLoCo(model.parameters(), LOCAL_STEPS, outer_optimizer)

    sampler = DistributedSampler(train_data, hvd.size(), hvd.rank(), seed=seed * EPOCHS)
    loader = DataLoader(train_data, BATCH, sampler=sampler)
    steps, warmup = EPOCHS * len(loader), WARMUP_EPOCHS * len(loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (
            (1 + (hvd.size() - 1) * step / warmup) / hvd.size()
            if step < warmup
            else (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        ),
    )
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            if method == "powersgd":
                powersgd.average_gradients()
            optimizer.step()
            scheduler.step()
            if method == "diloco":
                diloco.step()
    diloco.synchronize()
    return model


def main():
    hvd.init()
    torch.set_num_threads(1)
    train_data, test_data = example.load_data()
    seeds, result = int(sys.argv[1]), {}
    for method in sys.argv[2:]:
        before = sent_bytes()
        models = [train(method, seed, train_data) for seed in range(seeds)]
        result[method] = {
            "bytes": (sent_bytes() - before) / seeds,
            "accuracy": [example.accuracy(m, test_data, torch.device("cpu")) for m in models],
        }
    if hvd.rank() == 0:
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
