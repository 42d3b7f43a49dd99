"""Measures, on the real values, what 16-bit weights and gradients lose to rounding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxlint.capture.live.observed import LostUpdates, Observed, Underflow
from fxlint.capture.live.weights import Weights, memory_of
from fxlint.domain.dtypes import dtype_named
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import Op, OpInfo, map_leaves, tensors_among

_NARROW = (torch.float16, torch.bfloat16)
_MOVES = ("add", "sub", "lerp", "mul", "_fused_")
_FEWEST_BITS = 2.0**-20
"""Below this, float16 has four bits left."""
_SHARE_FLUSHED, _RELATIVE_ERROR = 0.25, 0.02


class Rounding:
    def __init__(self, observed: Observed, weights: Weights) -> None:
        self._observed, self._weights = observed, weights
        self._visits: dict[object, dict[int, int]] = {}

    def before_update(
        self, func: Op, info: OpInfo, args: Any, kwargs: dict[str, Any], site: Callable[[], Site], passes: int
    ) -> Callable[[Any], None] | None:
        """For an op that moves 16-bit tensors: what takes its result, and counts the elements that stayed."""
        name = info.name.removeprefix("_foreach_")
        targets = tensors_among(*args[:1])
        if not (name.startswith(_MOVES) and any(each.dtype in _NARROW for each in targets)) or info.out_names:
            return None
        if any(memory_of(each) is None or self._weights.with_gradient_at(each) for each in targets):
            return None
        is_weight = any(map(self._weights.at, targets))
        if not (is_weight or info.writes):
            return None
        key = (place := site()).frames, name, is_weight
        visits = self._visits.setdefault(key, {})
        visit = visits.setdefault(passes, len(visits) + 1)
        if visit & (visit - 1) and visit % 16:  # It costs more than the update, so only some are measured.
            return None
        before = [each.detach().clone() for each in targets]
        wide_args, wide_kwargs = map_leaves(_widened, (args, kwargs))
        wide = func(*wide_args, **wide_kwargs)

        def count(result: Any) -> None:
            after, wanted = (targets, wide_args[0]) if info.writes else (result, wide)
            rows = zip(targets, before, tensors_among(after), tensors_among(wanted), strict=False)
            for target, old, new, exact in rows:
                if old.dtype in _NARROW and (old.dtype, old.shape) == (new.dtype, new.shape):
                    fresh = LostUpdates(place, dtype_named(old.dtype).name, is_weight, name == "mul")
                    lost = self._observed.lost_updates.setdefault(key, fresh)
                    self._add(lost, visit, target, should_move=exact != old.float(), stays=new == old)

        return count

    def _add(
        self,
        lost: LostUpdates,
        visit: int,
        target: torch.Tensor,
        *,
        should_move: torch.Tensor,
        stays: torch.Tensor,
    ) -> None:
        counts = lost.rounds.setdefault(visit, [0, 0])
        stuck, moved = int((should_move & stays).sum()), int(should_move.sum())
        counts[:] = counts[0] + stuck, counts[1] + moved
        weight = self._weights.at(target)
        if weight and weight.name and 2 * stuck > moved:
            lost.names[weight.name] = None

    def after_backward_op(
        self, info: OpInfo, args: Sequence[Any], result: Any, site: Callable[[], Site]
    ) -> None:
        """Call for a backward pass whose loss was not scaled."""
        if not (isinstance(result, torch.Tensor) and result.dtype is torch.float16 and result.numel()):
            return
        source = next(iter(tensors_among(args)), None)
        if self._observed.underflow or source is None or not (source.is_floating_point() and source.numel()):
            return
        if memory_of(result) is None or memory_of(source) is None:
            return
        largest, given = float(result.abs().max()), float(source.abs().max())
        if info.name == "_to_copy" and given:
            flushed = int(((result == 0) & (source != 0)).sum()) / int(source.count_nonzero())
            error = float((result.to(source.dtype) - source).norm() / source.norm())
            if (flushed >= _SHARE_FLUSHED and error >= _RELATIVE_ERROR) or given < _FEWEST_BITS:
                self._observed.underflow = Underflow(site(), given, flushed)
        # A mask or a dead unit gives exact zeros, and a division by a count is no such thing.
        elif largest < _FEWEST_BITS <= given and (
            largest or (len(tensors_among(args)) == 1 and info.name == "div")
        ):
            self._observed.underflow = Underflow(site(), largest, None)


def _widened(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to(torch.float32 if value.dtype in _NARROW else value.dtype, copy=True)
