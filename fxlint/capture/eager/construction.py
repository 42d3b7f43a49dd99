"""Finding the parameters and buffers that a constructor allocates and never fills."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fxlint.capture.core.observations import widened
from fxlint.capture.core.sites import SiteFinder
from fxlint.finding import Location
from fxlint.sandbox.structure import owned_tensors
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import DispatchMode, Op, describe, storage_id

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Allocations(DispatchMode):
    """Fills fresh memory with NaN. Whatever initialises it, torch or not, removes the NaN."""

    def __init__(self, sites: SiteFinder, earlier: Allocations | None = None) -> None:
        super().__init__()
        self._sites = sites
        self._origins: dict[int, Site] = dict(earlier._origins) if earlier else {}

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.layout is torch.strided and not result.is_meta:
            info = describe(func)
            if info.name in _ALLOCATORS and result.is_floating_point():
                result.fill_(torch.nan)
                self._origins[storage_id(result)] = self._sites.here()
            elif not (info.is_view or info.writes):
                # Follow copies, as made by `.half()`. The address may also be that of freed memory.
                self._origins.pop(storage_id(result), None)
                if (
                    args
                    and isinstance(args[0], torch.Tensor)
                    and (origin := self._origins.get(storage_id(args[0])))
                ):
                    self._origins[storage_id(result)] = origin
        return result

    def unwritten(self, function: Any) -> dict[int, tuple[Location, ...]]:
        """Where each tensor that still has unwritten memory was allocated. That memory becomes 0."""
        found = {}
        for tensor in owned_tensors(function).values():
            origin = self._origins.get(storage_id(tensor))
            if origin is not None and tensor.is_floating_point() and widened(tensor.detach()).sum().isnan():
                found[storage_id(tensor)] = origin.stack
                tensor.detach().copy_(widened(tensor.detach()).masked_fill(tensor.isnan(), 0))
        return found


@contextmanager
def watch_allocations(earlier: Allocations | None = None) -> Iterator[Allocations]:
    """Build a model inside this, then ask the result what it or an `earlier` block left `unwritten`."""
    # Two frames out, past contextlib, is the `with` statement.
    with Allocations(SiteFinder({}, sys._getframe(2)), earlier) as allocations:
        yield allocations
