"""What watching a training loop costs: by the number of weights, and on the iterations that are not recorded.

python benchmarks/training.py
"""

import time

import torch
from torch import nn

import fxlint


def iteration_of(layers, width, rows):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())

    def iteration():
        start = time.process_time()
        optimizer.zero_grad()
        model(torch.randn(rows, width)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return time.process_time() - start

    return iteration


def whole_run(layers):
    iteration, start = iteration_of(layers, 16, 8), time.process_time()
    with fxlint.watch() as report:
        for _ in range(50):
            iteration()
    assert report.status == "complete"
    return time.process_time() - start


def main():
    whole_run(1)
    print(f"200 tensors against 20: {whole_run(100) / whole_run(10):.1f}x")
    for width, rows in ((16, 8), (512, 1024)):
        iteration = iteration_of(6, width, rows)
        plain = sorted(iteration() for _ in range(15))[7]
        with fxlint.watch():
            watched = sorted(iteration() for _ in range(15))[7]
        print(f"a later iteration of {1000 * plain:.0f} ms: {watched / plain:.2f}x")


if __name__ == "__main__":
    main()
