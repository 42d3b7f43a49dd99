"""Fresh inputs of the same kind as the example."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from fxlint.capture.core.program import Declaration, Program
from fxlint.equivalence.noise import is_whole, typical
from fxlint.equivalence.running import named_inputs
from fxlint.equivalence.shadow_memory import has_shadow
from fxlint.targets.expressions import evaluate
from fxlint.witness.trial import with_inputs

_ENOUGH_ROWS = 8
_MOST_QUANTILES = 2**14
_SENTINEL = 1e3
"""A value that repeats and is this many times the usual size stands for "masked"."""


class Sampler:
    """Each input keeps its shape, strides, dtype, sign, spread and whatever structure can be seen in it."""

    def __init__(self, example: Program) -> None:
        self._example = example
        self._inputs = named_inputs(example)
        self._floats = {
            path: _Floats(tensor, *self._limits(path))
            for path, tensor in self._inputs.items()
            if has_shadow(tensor) and tensor.numel() and not _is_discrete(tensor.detach())
        }

    @property
    def continuous(self) -> frozenset[str]:
        """The inputs that are neither masks nor ids."""
        return frozenset(self._floats)

    @property
    def varies(self) -> bool:
        return bool(self._floats) or any(map(_can_shuffle, self._inputs.values()))

    def draw(self, seed: int, *, shuffling: bool = True) -> Program:
        """Without `shuffling`, integers stay as they are, for the programs that rely on their order."""
        values = {}
        for path, old in self._inputs.items():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{path} {seed}".encode()))
            if path in self._floats:
                new = self._floats[path].draw(generator)
            elif shuffling and _can_shuffle(old):
                new = _shuffled(old.detach().cpu(), generator)
            else:
                continue
            values[path] = torch.empty_like(old).copy_(new).requires_grad_(old.requires_grad)
        return with_inputs(self._example, values)

    def _limits(self, path: str) -> tuple[float, float]:
        declared, sizes = self._example.declared.get(path, Declaration()), self._example.example_sizes
        return (
            -math.inf if declared.low is None else evaluate(declared.low, sizes),
            math.inf if declared.high is None else evaluate(declared.high, sizes),
        )


def unlike_their_start(weights: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Other values for the weights that are constant. A bias of zeros hides that it is never added."""
    generator = torch.Generator().manual_seed(seed)
    changed = {}
    for name, weight in weights.items():
        values = weight.detach().flatten()
        if weight.is_floating_point() and len(values) and bool((values == values[0]).all()):
            steps = torch.randint(-16, 17, values.shape, generator=generator).to(values.device) / 64
            moved = values * (1 + steps) if float(values[0]) else steps
            changed[name] = moved.bfloat16()  # So that both programs can hold them, in any dtype.
    return changed


def _is_discrete(tensor: Tensor) -> bool:
    """A mask, or labels in a float dtype. Large values in a narrow dtype are whole too, but varied."""
    if tensor.is_complex():
        return False
    values = tensor.double()
    exact = 1 / torch.finfo(tensor.dtype).eps
    return is_whole(values) and (typical(values) < exact or len(values.unique()) <= 3)


def _can_shuffle(tensor: Tensor) -> bool:
    """Ids and labels can be. Masks and offsets hold their meaning in their order."""
    if tensor.layout is not torch.strided or tensor.dtype == torch.bool or tensor.numel() < 2:
        return False
    if tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized:
        return False
    values = tensor.long()
    steps = values.diff(dim=_longest_axis(tensor))
    return not (int(values.min()) >= 0 and int(values.max()) <= 1) and bool(
        (steps < 0).any() & (steps > 0).any()
    )


def _longest_axis(tensor: Tensor) -> int:
    return max(range(tensor.dim()), key=lambda axis: (tensor.shape[axis], axis))


def _shuffled(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Along one axis and alike in every lane, which keeps rows whole and each column's range."""
    axis = _longest_axis(tensor)
    return tensor.index_select(axis, torch.randperm(tensor.shape[axis], generator=generator))


class _Floats:
    """The distribution of one float input."""

    def __init__(self, tensor: Tensor, low: float, high: float) -> None:
        self._is_complex = tensor.is_complex()
        example = tensor.detach().cpu().resolve_conj()
        self._values = values = (torch.view_as_real(example) if self._is_complex else example).double()
        self._slack = 8 * torch.finfo(tensor.dtype).eps
        self._kept = ~values.isfinite() | _repeated(values, values == 0)
        self._kept |= _repeated(values, values.abs() > _SENTINEL * max(typical(values), 1))
        self._low, self._high = _inside(tensor.dtype.to_real(), low, high)
        self._is_symmetric = values.dim() > 1 and values.shape[-1] == values.shape[-2] > 1
        self._is_symmetric = self._is_symmetric and self._is_near(values, values.mT)
        self._has_ordered_columns = _has_ordered_columns(values)
        self._constraint = self._find_constraint()
        axis = _axis_of_features(values)
        self._axis = axis
        lanes = (
            [(values, self._kept)]
            if axis is None
            else zip(values.unbind(axis), self._kept.unbind(axis), strict=True)
        )
        self._quantiles = [_quantiles(lane[~kept]) for lane, kept in lanes]

    def draw(self, generator: torch.Generator) -> Tensor:
        old = self._values
        if self._is_symmetric:  # Scaling rows and columns alike keeps it positive definite too.
            scale = 1 - torch.rand(old.shape[:-1], dtype=old.dtype, generator=generator) / 8
            has_unit_diagonal = bool((old.diagonal(dim1=-2, dim2=-1) == 1).all())
            order = torch.randperm(old.shape[-1], generator=generator)
            new = (
                old[..., order, :][..., order]
                if has_unit_diagonal
                else old * (scale[..., None] * scale[..., None, :])
            )
        elif self._has_ordered_columns and not self._constraint:  # Such as the corners of boxes.
            new = old * (1 - torch.rand((*old.shape[:-1], 1), dtype=old.dtype, generator=generator) / 8)
        else:
            shares = torch.rand(old.shape, dtype=old.dtype, generator=generator)
            lanes = [shares] if self._axis is None else shares.unbind(self._axis)
            drawn = list(map(_at_shares, self._quantiles, lanes))
            new = drawn[0] if self._axis is None else torch.stack(drawn, self._axis)
            new = self._constrained(torch.where(self._kept, old, new))
        new = torch.where(self._kept & (not self._is_symmetric), old, new.clamp(self._low, self._high))
        new = torch.where(old.isfinite(), new, old)
        return torch.view_as_complex(new.contiguous()) if self._is_complex else new

    def _find_constraint(self) -> tuple[str, int] | None:
        values = self._values
        for axis in dict.fromkeys((values.dim() - 1, 1, 0)):
            if not 0 <= axis < values.dim() or values.shape[axis] < 2:
                continue
            one = torch.ones(())
            if bool((values >= 0).all()) and self._is_near(values.sum(axis), one):
                return "sum", axis
            if self._is_near(values.logsumexp(axis) + 1, one):
                return "logsumexp", axis
            if self._is_near(values.norm(dim=axis), one):
                return "norm", axis
        if values.dim() and values.shape[-1] > 2 and values.numel() >= _ENOUGH_ROWS:
            steps = values.diff()
            if bool((steps >= 0).all()) or bool((steps <= 0).all()):
                return "ascending" if bool((steps >= 0).all()) else "descending", -1
        return None

    def _constrained(self, values: Tensor) -> Tensor:
        match self._constraint:
            case "sum", axis:
                return values / values.sum(axis, keepdim=True)
            case "logsumexp", axis:
                return values.log_softmax(axis)
            case "norm", axis:
                return values / torch.linalg.vector_norm(values, dim=axis, keepdim=True)  # type: ignore[no-any-return]
            case order, axis:
                return values.sort(axis, descending=order == "descending").values
        return values

    def _is_near(self, values: Tensor, expected: Tensor) -> bool:
        return torch.allclose(
            values, expected.to(values), rtol=self._slack, atol=self._slack * typical(values)
        )


def _repeated(values: Tensor, special: Tensor) -> Tensor:
    """Special values mean something, such as padding, only if there are several and they are few kinds."""
    return special & (int(special.sum()) > 1 and len(values[special].unique()) <= 2)


def _inside(dtype: torch.dtype, low: float, high: float) -> tuple[float, float]:
    """The ends of a range, moved inwards to values that the dtype holds."""
    info = torch.finfo(dtype)
    exact = torch.tensor([max(low, info.min), min(high, info.max)], dtype=torch.float64)
    ends = exact.to(dtype)
    is_outside = torch.stack([ends[0] < exact[0], ends[1] > exact[1]])
    first, last = (
        torch.where(is_outside, ends.nextafter(ends.flip(0)), ends).tolist() if info.bits > 8 else exact
    )
    return float(first), float(last)


def _has_ordered_columns(values: Tensor) -> bool:
    if values.dim() < 2 or not 2 <= values.shape[-1] <= 8 or values.numel() < _ENOUGH_ROWS * values.shape[-1]:
        return False
    rows = values.flatten(0, -2)
    return bool((rows[:, :, None] < rows[:, None, :]).all(0).any())


def _axis_of_features(values: Tensor) -> int | None:
    """An axis whose positions plainly have their own means or scales, as the columns of a table do."""
    for axis in dict.fromkeys((values.dim() - 1, 1)) if values.dim() > 1 else ():
        lanes = values.nan_to_num(0, 0, 0).movedim(axis, 0).flatten(1)
        if 1 < len(lanes) <= 4096 and lanes.shape[1] >= _ENOUGH_ROWS:
            spreads = lanes.std(1)
            if lanes.mean(1).std() > spreads.mean() or spreads.max() > 20 * spreads.min():
                return axis
    return None


def _quantiles(values: Tensor) -> Tensor:
    """The sorted values, and beyond each end one that a larger sample might have held."""
    if not values.numel():
        return values.new_zeros(2)
    ordered = values.flatten().sort().values
    count, least, most = len(ordered), float(ordered[0]), float(ordered[-1])
    reach = float(ordered.std()) / math.log2(count) if most > least else abs(most) / 8 * (count == 1)
    low = max(least - reach, least / 2 if least >= 0 else -1 if least >= -1 else -math.inf)
    high = min(most + reach, most / 2 if most <= 0 else 1 if most <= 1 else math.inf)
    if count > _MOST_QUANTILES:
        return ordered[torch.linspace(0, count - 1, _MOST_QUANTILES, dtype=torch.float64).long()]
    return torch.cat([ordered.new_tensor([low]), ordered, ordered.new_tensor([high])])


def _at_shares(quantiles: Tensor, shares: Tensor) -> Tensor:
    place = shares * (len(quantiles) - 1)
    index = place.long()
    return torch.lerp(quantiles[index], quantiles[index + 1], place - index)
