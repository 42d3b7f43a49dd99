"""The float32 model on the batches: the size of each op's results, and of what enters and leaves a module."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from fxlint.capture.eager.peaks import Peaks, size_of
from fxlint.errors import TargetError
from fxlint.precision.plan import Casts
from fxlint.precision.shell import Shell
from fxlint.sandbox.structure import tensors_in
from fxlint.source.sites import raised_at
from fxlint.spelling import excerpt
from fxlint.targets.signatures import Call
from fxlint.torch_compat.dispatch import map_leaves, plain_torch

_MOST_KEPT = 1 << 20
"""How many elements of each result are kept to compare with. The logits of a long batch outweigh a layer."""


class Measurement:
    def __init__(
        self, model: nn.Module, batches: Sequence[Call], dtype: torch.dtype, on_batch: Callable[[], None]
    ) -> None:
        self.inputs: dict[str, float] = defaultdict(float)
        self.outputs: dict[str, float] = defaultdict(float)
        self.callers: dict[str, set[str]] = defaultdict(set)
        """For each module that was called, the modules that called it."""
        self.results: list[dict[str, torch.Tensor]] = []
        self._flushed, self._nonzero = Counter[str](), Counter[str]()
        limits = torch.finfo(dtype)
        self._least, self._running = limits.smallest_normal * limits.eps / 2, list[str]()
        shell = Shell(model, Casts(torch.float32))
        for path, module in shell.modules.items():
            module.register_forward_pre_hook(partial(self._before, path), with_kwargs=True)
            module.register_forward_hook(partial(self._after, path))
        watcher = Peaks(shell.modules, limits.max)
        for number, batch in enumerate(batches, 1):
            try:
                with shell.running(), watcher:
                    result = call(shell.model, batch)
            except Exception as error:
                problem = f"{type(error).__name__}: {excerpt(str(error).partition(chr(10))[0], 200)}"
                raise TargetError(
                    f"batch {number} does not fit the model, which raised {problem}",
                    raised_at(error.__traceback__),
                ) from error
            self.results.append(sample_of(result))
            if any(each.isnan().any() for each in self.results[-1].values()):
                raise TargetError(
                    f"batch {number} gives NaN in float32 already\nhelp: `fxlint check` finds where it starts"
                )
            on_batch()
        self.peaks = watcher.found

    def underflow(self, path: str) -> float:
        return self._flushed[path] / (self._nonzero[path] or 1)

    def _before(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.callers[path].update(self._running[-1:])
        self._running.append(path)
        with plain_torch():
            self.inputs[path] = max(self.inputs[path], *map(size_of, floats_in([args, kwargs])), 0)

    def _after(self, path: str, module: nn.Module, args: Any, result: Any) -> None:
        self._running.pop()
        with plain_torch():
            tensors = floats_in(result)
            self.outputs[path] = max(self.outputs[path], *map(size_of, tensors), 0)
            for sizes in (_thinned(each, 1 << 14).abs() for each in tensors[:1]):
                self._nonzero[path] += (nonzero := int(sizes.count_nonzero()))
                self._flushed[path] += nonzero - int((sizes > self._least).sum())


def call(model: nn.Module, batch: Call) -> Any:
    """The model may write to its arguments."""
    with plain_torch():
        args, kwargs = map_leaves(
            lambda each: each.detach().clone() if torch.is_tensor(each) else each,
            (batch.args, dict(batch.kwargs)),
        )
    return model(*args, **kwargs)


def floats_in(value: Any) -> list[torch.Tensor]:
    """Those in plain containers, which are the ones that a cast reaches. A cache object is passed over."""
    found: list[torch.Tensor] = []
    map_leaves(
        lambda each: found.append(each) if torch.is_tensor(each) and each.is_floating_point() else None, value
    )
    return found


def sample_of(result: Any) -> dict[str, torch.Tensor]:
    """The first float tensor of a result: a model's logits or its loss, and not its caches."""
    floats = ((path, each) for path, each in tensors_in(result) if each.is_floating_point())
    return {path: _thinned(each, _MOST_KEPT).float().clone() for path, each in list(floats)[:1]}


def _thinned(tensor: torch.Tensor, most: int) -> torch.Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // most | 1]
