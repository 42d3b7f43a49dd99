"""Follows each NaN and inf of a live program back to the op that made it, with nothing recorded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.live.memory import WeakTable
from fxlint.capture.live.observed import Origin
from fxlint.capture.live.weights import memory_of
from fxlint.domain.dtypes import dtype_named
from fxlint.finding import Phase
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import OpInfo, next_sequence_number, running_autograd_node, tensors_among

_MEANT = "meant"
"""Marks the infinity of a mask, or a NaN that the program fills in itself."""
_MOST_SITES = 200_000
_SUMMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_spoilt(tensor: torch.Tensor) -> bool:
    """False for a tensor on a GPU, as the answer would make every op wait."""
    if tensor.dtype not in _SUMMED or not tensor.is_cpu or memory_of(tensor) is None:
        return False
    total = tensor.sum(dtype=torch.float32) if tensor.dtype is torch.float16 else tensor.sum()
    return not (math.isfinite(total.item()) or bool(tensor.isfinite().all()))


class FaultTracer:
    def __init__(self, sites: SiteFinder) -> None:
        self._sites = sites
        self._origins = WeakTable()
        self._forward: dict[int, tuple[Site, str]] = {}
        """The op behind each autograd node, by its sequence number."""

    def origin_of(self, tensor: torch.Tensor) -> Origin | None:
        origin = self._origins.get(memory_of(tensor))
        return origin if isinstance(origin, Origin) else None

    def running_site(self) -> tuple[Site, str | None]:
        """In a backward pass, that of the forward op, with its name."""
        node = running_autograd_node()
        known = self._forward.get(node[0]) if node and not node[1] else None
        return known or (self._sites.here(), None)

    def before(self, info: OpInfo, operands: Sequence[torch.Tensor]) -> None:
        if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
            if len(self._forward) > _MOST_SITES:
                self._forward.clear()
            # An op that makes no node, as `ones_like` does not, finds the number taken.
            self._forward.setdefault(next_sequence_number() - 1, (self._sites.here(), info.name))

    def after(
        self, info: OpInfo, args: Sequence[Any], results: Sequence[torch.Tensor], phase: Phase
    ) -> list[torch.Tensor]:
        """Mark the results that are not finite, and return them."""
        spoilt = []
        for position, result in enumerate(results):
            if is_spoilt(result):
                # A foreach op pairs the items of its lists.
                row = [each[position] if _is_column(each, info, len(results)) else each for each in args]
                self._origins.set(memory_of(result), self._blamed(info, row, result, phase))
                spoilt.append(result)
            elif info.writes and self._origins.get(memory := memory_of(result)) and _is_whole(result):
                self._origins.set(memory, None)
        return spoilt

    def _blamed(self, info: OpInfo, args: Sequence[Any], result: torch.Tensor, phase: Phase) -> object:
        # What an op has written to shows its old state only in the table.
        given = [
            self._origins.get(memory_of(each))
            for each in tensors_among(*args)
            if (
                self._origins.get(memory_of(each))
                if memory_of(each) is memory_of(result)
                else is_spoilt(each)
            )
        ]
        has_nan = bool(result.isnan().any())
        if origins := [each for each in given if isinstance(each, Origin)]:
            return max(origins, key=lambda each: each.has_nan == has_nan)
        is_filled = any(isinstance(each, float) and not math.isfinite(each) for each in args)
        if is_filled or (given and None not in given and not has_nan):
            return _MEANT
        if None in given and not (has_nan or bool(result.isposinf().any())):
            return _MEANT  # A mask that was made before the watching began.
        site, forward_op = self.running_site()
        name = forward_op or info.name.removeprefix("_foreach_")
        kind: Any = (
            "from outside"
            if None in given or info.name == "lift_fresh"
            else "from a mask"
            if given
            else "new"
        )
        return Origin(site, name, phase, dtype_named(result.dtype).name, kind, has_nan)


def _is_column(argument: Any, info: OpInfo, rows: int) -> bool:
    return info.name.startswith("_foreach_") and isinstance(argument, list | tuple) and len(argument) == rows


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= tensor.untyped_storage().nbytes()
