"""How large each op's results really get, with none of them kept."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxlint.capture.core.sites import SiteFinder
from fxlint.source.sites import Site, Spot
from fxlint.torch_compat.dispatch import (
    DispatchMode,
    Op,
    describe,
    is_only_composite,
    is_plain_op,
    map_leaves,
    run_composite,
    tensors_among,
    without_function_modes,
)


@dataclass
class Peak:
    site: Site
    op: str
    size: float = 0.0
    given: float = 0.0
    """The size of its operands at that time, if the result was past the limit."""


class OpWatcher(DispatchMode):
    """Calls `on_op` for each op that computes floats."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.sites = SiteFinder(
            {id(module): path for path, module in modules.items()}, sys._getframe(1).f_back
        )

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            if is_plain_op(func) and is_only_composite(func):
                with self:
                    return run_composite(func, *args, **(kwargs or {}))
            result = self.run(func, args, kwargs or {})
            first = next(iter(tensors_among(result)), None)
            if is_plain_op(func) and first is not None and first.is_floating_point() and first.numel():
                info = describe(func)
                if not (info.is_view or info.changes_metadata or "empty" in info.name):
                    self.on_op(func, args, kwargs or {}, first)
            return result

    def run(self, func: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def on_op(self, func: Op, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> None:
        raise NotImplementedError


class Peaks(OpWatcher):
    def __init__(self, modules: Mapping[str, nn.Module], limit: float) -> None:
        super().__init__(modules)
        self.found: dict[Spot, Peak] = {}
        """In the order in which they first ran."""
        self._limit = limit

    def on_op(self, func: Op, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> None:
        site, info, size = self.sites.here(), describe(func), size_of(result)
        operands = [each for each in tensors_among(*args) if each.is_floating_point()]
        if result.dtype is torch.float16 and not (
            info.writes or math.isfinite(result.sum(dtype=torch.float32))
        ):
            wide_args, wide_kwargs = map_leaves(_widened, (args, kwargs))
            size = size_of(tensors_among(func(*wide_args, **wide_kwargs))[0], result.dtype)
        peak = self.found.setdefault(site.spot, Peak(site, info.name))
        if size > peak.size:
            peak.op, peak.size = info.name, size
            peak.given = max(map(size_of, operands), default=0) if size > self._limit else 0


def size_of(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> float:
    """The largest finite magnitude, apart from a mask's, which is at the end of any dtype on purpose."""
    if not tensor.numel() or tensor.layout is not torch.strided:
        return 0.0
    tensor = tensor.detach().float() if tensor.element_size() == 1 else tensor.detach()
    low, high = map(float, torch.aminmax(tensor))
    is_wide = torch.finfo(dtype or tensor.dtype).max > 1e30
    floor = -1e30 if is_wide else torch.finfo(dtype or tensor.dtype).min * 0.99
    if not (low > floor and high < math.inf) and (is_wide or dtype is None):
        return float(tensor.where((tensor > floor) & (tensor < math.inf), 0).abs().max())
    return max(-low, high) if math.isfinite(high - low) else float(tensor.nan_to_num(0, 0, 0).abs().max())


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype is torch.float16:
        return value.float()
    return torch.float32 if value is torch.float16 else value
