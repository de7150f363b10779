"""What each library's script trains. The scripts know nothing of hvd."""

import json
import os

import torch
import torch.distributed as dist

STEPS, BATCH, RATE = 3, 8, 0.1
_random = torch.Generator().manual_seed(0)
INPUTS, TARGETS = torch.randn(BATCH, 4, generator=_random), torch.randn(BATCH, 1, generator=_random)
# Each epoch is one batch, so how a library shuffles and shares it out does not matter.
DATASET = [{"x": x, "labels": y} for x, y in zip(INPUTS, TARGETS, strict=True)]
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.second = torch.nn.Linear(4, 6), torch.nn.Linear(6, 1)

    def forward(self, x, labels):
        return {"loss": (self.second(self.first(x).tanh()) - labels).square().mean()}


def own_loss(model):
    return model(INPUTS[RANK::SIZE], TARGETS[RANK::SIZE])["loss"]


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        own_loss(model).backward()
        optimizer.step()


def weights(parameters):
    return torch.cat([each.detach().flatten() for each in parameters]).tolist()


def report(parameters):
    found = [dist.get_backend(), dist.get_world_size(), weights(parameters)]
    os.write(1, f"\nreplica {json.dumps(found)}\n".encode())
    dist.barrier()
