"""A model of a training step on many GPUs. docs/performance.md states it."""

import dataclasses
import math

HOSTS, GPUS_PER_HOST, BATCH = 128, 4, 64
BYTES_PER_SECOND = 25e9 / 8
BUCKET_BYTES = 24 << 20  # A rank submits its gradients once it has this many bytes.
# Assumed for one P100 in float32, as in Horovod's measurement.
IMAGES_PER_SECOND = {"ResNet-50": 220, "VGG-16": 150}


@dataclasses.dataclass
class Costs:
    wire_share: float  # Of the link's rate that a large allreduce reaches.
    hop: float  # Seconds from one agent to another.
    negotiation: float  # Seconds.


def layers_of(name):
    """The operations and the gradient bytes of each layer, in the order of backward."""
    import torch
    import train

    with torch.device("meta"):
        model, shape = {"ResNet-50": train.resnet50, "VGG-16": train.vgg16}[name]()
        layers = []

        def note(layer, _, output):
            operations = output.numel() * layer.weight[0].numel()
            layers.append((operations, sum(p.nbytes for p in layer.parameters())))

        for layer in model.modules():
            if hasattr(layer, "weight"):
                layer.register_forward_hook(note)
        model(torch.empty(shape))
    return layers[::-1]


def efficiency(name, costs, overlap):
    layers, alone = layers_of(name), BATCH / IMAGES_PER_SECOND[name]
    seconds_per_operation = alone * 2 / 3 / sum(operations for operations, _ in layers)
    ring_latency = 4 * math.sqrt(HOSTS) * costs.hop
    now, link_free, bucket = alone / 3, 0, 0
    for index, (operations, size) in enumerate(layers, 1):
        now += operations * seconds_per_operation
        bucket += size
        if index == len(layers) or (overlap and bucket >= BUCKET_BYTES):
            sending = 2 * (HOSTS - 1) / HOSTS * bucket / (BYTES_PER_SECOND * costs.wire_share)
            link_free = max(link_free, now + costs.negotiation) + ring_latency + sending
            bucket = 0
    return alone / link_free
