"""Keeping a batch, and saving it if it fails."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fxlint.sandbox.structure import tensors_in

FORMAT = 1


def kept(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the arguments and the random state, which the call is about to change."""
    copies = {
        id(tensor): tensor.detach().clone().requires_grad_(tensor.requires_grad)
        for _, tensor in tensors_in([args, kwargs])
    }

    def copied(value: Any) -> Any:
        return copy.deepcopy(value, dict(copies)) if any(True for _ in tensors_in(value)) else value

    batch = {
        "args": tuple(map(copied, args)),
        "kwargs": {name: copied(value) for name, value in kwargs.items()},
        "rng_state": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        batch["cuda_rng_state"] = torch.cuda.get_rng_state()
    return batch


def save(
    directory: Path, batch: Mapping[str, Any], state: Mapping[str, Any] | None, step: int, rank: int
) -> Path:
    """Write a new file."""
    contents = {"format": FORMAT, "step": step, "rank": rank, **batch}
    if state is not None:
        contents["state_dict"] = state
    directory.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        path = directory / f"step{step}-rank{rank}{f'-{attempt}' * (attempt > 1)}.pt"
        try:
            file = path.open("xb")
        except FileExistsError:
            continue
        try:
            with file:
                torch.save(contents, file)
        except BaseException:
            path.unlink()
            raise
        break
    return path
