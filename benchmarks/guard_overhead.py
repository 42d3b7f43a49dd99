"""Time a guarded training step against a plain `torch.compile` step, in interleaved runs.

Usage: python benchmarks/guard_overhead.py [NAME]... [--seconds N] [--others] [--device DEVICE] [--cpu-time]
"""

import argparse
import random
import statistics
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import fxlint


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, is_token):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~is_token[:, None, None], -torch.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """A softmax that padding can mask whole, in every layer, and a mean over the tokens."""

    def __init__(self, width=256, layers=4):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, width), nn.Linear(width, 10)
        self.blocks = nn.ModuleList(Block(width, 4) for _ in range(layers))

    def forward(self, tokens, is_token, labels):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, is_token)
        pooled = (x * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)
        return F.cross_entropy(self.head(pooled), labels)

    @staticmethod
    def batch():
        return (
            torch.randint(1000, (8, 128)),
            torch.arange(128) < torch.randint(64, 129, (8, 1)),
            torch.randint(10, (8,)),
        )


class GraphNetwork(nn.Module):
    """A mean over each node's neighbours, of which it may have none, in every layer."""

    def __init__(self, width=128, layers=3):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(layers))

    def forward(self, x, source, target, labels):
        for layer in self.layers:
            total = torch.zeros_like(x).index_add(0, target, x[source])
            degree = x.new_zeros(len(x)).index_add(0, target, x.new_ones(len(target)))
            x = layer(torch.cat([x, total / degree[:, None]], 1)).relu()
        return F.cross_entropy(x, labels)

    @staticmethod
    def batch(nodes=5000, edges=50_000):
        ends = torch.randint(nodes, (edges,)), torch.randperm(edges) % nodes
        return torch.randn(nodes, 128), *ends, torch.randint(128, (nodes,))


class SegmentationLoss(nn.Module):
    """Cross entropy and a soft IoU, whose union is 0 for a class that is absent and not predicted."""

    def forward(self, logits, labels):
        truth = F.one_hot(labels, logits.shape[1]).permute(0, 3, 1, 2)
        predicted = logits.softmax(1)
        overlap = (predicted * truth).sum((0, 2, 3))
        union = (predicted + truth).sum((0, 2, 3)) - overlap
        return F.cross_entropy(logits, labels) - (overlap / union).log().mean()

    @staticmethod
    def batch():
        return torch.randn(2, 19, 512, 512, requires_grad=True), torch.randint(19, (2, 512, 512))


class SmallSegmentationLoss(SegmentationLoss):
    """A step so short that the guard's fixed cost shows."""

    @staticmethod
    def batch():
        return torch.randn(2, 19, 128, 128, requires_grad=True), torch.randint(19, (2, 128, 128))


class MessagePassing(nn.Module):
    """A division by the degree in every layer, and a root at the end, whose slope is checked."""

    def __init__(self, width=128, layers=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x, source, target):
        degree = x.new_zeros(len(x)).index_add(0, target, x.new_ones(len(target)))
        for layer in self.layers:
            total = torch.zeros_like(x).index_add(0, target, layer(x)[source])
            x = (total / degree[:, None]).relu()
        return x.square().sum(1).sqrt().mean()

    @staticmethod
    def batch(nodes=2048, edges=8192):
        return torch.randn(nodes, 128), torch.randint(nodes, (edges,)), torch.randperm(edges) % nodes


MODELS = {
    "transformer": Transformer,
    "gnn": GraphNetwork,
    "segmentation": SegmentationLoss,
    "small-segmentation": SmallSegmentationLoss,
    "message-passing": MessagePassing,
}


def variants(model, with_others):
    """Each way to run the model, with whether anomaly detection is on."""
    plain = torch.compile(model)
    ways = {
        "torch.compile": (plain, False),
        "the same again": (plain, False),
        "guard": (fxlint.guard(model), False),
    }
    others = {
        "guard, unproven": (fxlint.guard(model, checks="unproven"), False),
        "nan_asserts": (torch.compile(model, options={"nan_asserts": True}), False),
        "detect_anomaly": (plain, True),
    }
    return ways | others if with_others else ways


def step(function, detects_anomalies, batch, leaves):
    with torch.autograd.set_detect_anomaly(detects_anomalies):
        loss = function(*batch)
        loss.backward()
    gradients = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    if loss.device.type != "cpu":
        torch.accelerator.synchronize()
    return loss, gradients


def measure(kind, arguments):
    torch.manual_seed(0)
    model = kind().to(arguments.device)
    batch = [each.detach().to(arguments.device).requires_grad_(each.requires_grad) for each in model.batch()]
    leaves = [*model.parameters(), *(each for each in batch if each.requires_grad)]
    flagged = [each.rule for each in fxlint.check(model, batch).shown]
    assert flagged
    print(f"  flagged: {', '.join(flagged)}")
    ways = variants(model, arguments.others)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    expected = step(*ways["torch.compile"], batch, leaves)
    for name, way in list(ways.items()):
        try:
            for _ in range(5):
                results = step(*way, batch, leaves)
        except AssertionError:
            print(f"  {name:16} raises on this clean batch")
            del ways[name]
        else:
            torch.testing.assert_close(results, expected)
    times = {name: [] for name in ways}
    end = clock() + arguments.seconds
    while clock() < end:
        for name in random.sample(list(ways), len(ways)):
            start = clock()
            step(*ways[name], batch, leaves)
            times[name].append(clock() - start)
    plain = statistics.median(times["torch.compile"])
    for name, taken in times.items():
        median = statistics.median(taken)
        print(f"  {name:16} {1000 * median:7.2f} ms  {median / plain:.3f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--seconds", type=float, default=45, help="how long to time each model")
    parser.add_argument("--others", action="store_true", help="also time other ways to catch a NaN")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", fxlint.HazardWarning)
    for name in arguments.names or MODELS:
        print(name)
        torch.compiler.reset()
        measure(MODELS[name], arguments)


if __name__ == "__main__":
    main()
