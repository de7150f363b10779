"""Trains on scikit-learn's digits while hosts come and go.

    hvdrun -np 2 --min-np 1 -H localhost:1,127.0.0.1:1 python examples/pytorch_elastic.py

Each rank prints its pid. Kill one, and the other goes on from the last commit.
"""

import argparse
import os

import torch
from pytorch_digits import accuracy, build_model, load_data
from torch import nn
from torch.utils.data import DataLoader

import horovod.torch as hvd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.01, help="the learning rate for one rank")
    parser.add_argument("--batches-per-commit", type=int, default=5)
    options = parser.parse_args()

    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())
    train_data, test_data = load_data()
    sampler = hvd.elastic.ElasticSampler(train_data)
    loader = DataLoader(train_data, options.batch_size, sampler=sampler)
    model = build_model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), options.lr, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

    # After a failure or a resize this starts again from the top, with the last committed state.
    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> float:
        print(f"rank {hvd.rank()} of {hvd.size()} starts with pid {os.getpid()}")
        for group in optimizer.param_groups:
            group["lr"] = options.lr * hvd.size()
        while sampler.epoch < options.epochs:
            model.train()
            for index, (images, labels) in enumerate(loader):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
                optimizer.step()
                sampler.record_batch(index, options.batch_size)
                if (index + 1) % options.batches_per_commit == 0:
                    state.commit()
            sampler.set_epoch(sampler.epoch + 1)
            state.commit()
            correct = accuracy(model, test_data, device)
            if hvd.rank() == 0:
                print(f"epoch {sampler.epoch}: {correct:.1%}")
        return accuracy(model, test_data, device)

    result = train(hvd.elastic.TorchState(model, optimizer, sampler=sampler))
    if hvd.rank() == 0:
        print(f"held-out accuracy: {result:.1%}")


if __name__ == "__main__":
    main()
