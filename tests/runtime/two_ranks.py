"""One of two gloo processes that train a guarded model. It prints what each step of each set-up did."""

import datetime
import json
import sys
import warnings
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fxlint
from tests.runtime.guarding import BAD, GOOD, Pooled, guarded, rows


class Wide(Pooled):
    """Large enough for DDP to have dynamo split its graph, with a fault for each pass."""

    def __init__(self):
        super().__init__(width=600)
        self.head = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 1))
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x, slot):
        return super().forward(x, slot).sum() + (x * self.gain).square().sum(-1).sqrt().sum()


def sharded(model):
    fully_shard(model.head)
    return fully_shard(model)


SET_UPS = {
    "ddp outside": lambda model: DistributedDataParallel(guarded(model), bucket_cap_mb=1),
    "ddp inside": lambda model: guarded(DistributedDataParallel(model, bucket_cap_mb=1)),
    "fsdp outside": lambda model: sharded(guarded(model)),
    "fsdp inside": lambda model: guarded(sharded(model)),
}


def outcome(model, optimizer, *batches):
    optimizer.zero_grad()
    try:
        for position, batch in enumerate(batches, 1):
            with model.no_sync() if position < len(batches) else nullcontext():
                model(*batch).backward()
    except fxlint.NumericalError as error:
        finding = error.finding
        return [finding.rule, finding.phase, error.rank, error.step, str(error).partition("\n")[0]]
    optimizer.step()
    return None


def train(name, rank):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = SET_UPS[name](Wide())
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    good, poisoned = (rows(), GOOD), rows()
    poisoned[0] = torch.nan

    def on(faulty_rank, *batch):
        return batch if rank == faulty_rank else good

    steps = {
        "clean": [good],
        "forward": [on(1, rows(), BAD)],
        "backward": [on(0, torch.zeros(8, 3), GOOD)],
        "input": [on(1, poisoned, GOOD)],
        "afterwards": [good],
    }
    if "ddp" in name:
        steps["accumulated"] = [on(1, rows(), BAD), *[good] * (1 + rank)]
    results = {label: outcome(model, optimizer, *batches) for label, batches in steps.items()}
    if "ddp" in name and rank == 0:
        with torch.no_grad():  # One rank may evaluate alone.
            model(*good)
    results["last"] = outcome(model, optimizer, good)
    results["keys"] = [key.removeprefix("module.") for key in model.state_dict()] == list(Wide().state_dict())
    return results


def main(rank, store):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", fxlint.HazardWarning)
    warnings.filterwarnings("error", "fxlint could not")
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    results = {name: train(name, rank) for name in sys.argv[3:] or SET_UPS}
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
