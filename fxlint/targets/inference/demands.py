"""What torch's functions demand of their operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

Kind = Literal["float", "integer"]

_CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
_INDEX_AT = {
    "embedding": 0, "embedding_bag": 0, "one_hot": 0, "bincount": 0, "repeat_interleave": 1,
    **{f"{name}{end}": 2 for end in ("", "_") for name in (
        "gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy",
        "index_fill", "index_reduce",
    )},
}  # fmt: skip
_PRODUCTS = {"matmul", "__matmul__", "mm", "addmm", "bmm", "spmm", "_sparse_mm"}


@dataclass(frozen=True)
class Demand:
    operand: torch.Tensor
    kind: Kind | None = None
    rank: int | None = None
    lengths: dict[int, int] = field(default_factory=dict)
    """By axis."""
    shape: tuple[int, ...] | None = None
    is_fixed: bool = True
    """Whether the lengths are those of a weight, and not of another operand that may be wrong itself."""
    is_signal: bool = False
    """Whether the channels come before the other axes."""
    side: int | None = None
    """A good length for those other axes."""

    @property
    def has_wrong_kind(self) -> bool:
        if self.kind == "integer":
            return self.operand.is_floating_point() or self.operand.dtype == torch.bool
        return self.kind == "float" and not self.operand.is_floating_point()

    @property
    def has_wrong_rank(self) -> bool:
        return self.rank is not None and self.operand.dim() != self.rank


def demands_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Demand]:
    """The demands of one call, met or not."""
    try:
        return [each for each in _demands(name, args, kwargs) if isinstance(each.operand, torch.Tensor)]
    except (AttributeError, IndexError, KeyError, TypeError):
        return []  # The operands are not what the function takes, so it will say so itself.


def _demands(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Demand]:
    def argument(position: int, keyword: str, default: Any = None) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword, default)

    first = argument(0, "input")
    if name in _INDEX_AT:
        yield Demand(argument(_INDEX_AT[name], "index"), "integer")
    elif name in ("__getitem__", "__setitem__"):
        for index in args[1] if isinstance(args[1], tuple) else (args[1],):
            if isinstance(index, torch.Tensor) and index.dtype != torch.bool:
                yield Demand(index, "integer")
    elif name in ("eq", "ne", "__eq__", "__ne__"):
        if (
            isinstance(args[1], torch.Tensor) and first.shape != args[1].shape
        ):  # Each with each, as labels are.
            yield Demand(first, "integer")
    elif name == "linear":
        yield Demand(first, "float", max(first.dim(), 2), {-1: argument(1, "weight").shape[-1]})
    elif name == "bilinear":
        for position in (0, 1):
            yield Demand(args[position], "float", lengths={-1: args[2].shape[position + 1]})
    elif name in _CONVOLUTIONS:
        yield _convolved(first, argument(1, "weight"), argument(6, "groups", 1), argument(3, "stride"), name)
    elif name in ("batch_norm", "instance_norm", "group_norm"):
        for statistic in (*args[1:], *kwargs.values()):
            if isinstance(statistic, torch.Tensor):
                yield Demand(first, "float", lengths={1: len(statistic)})
                break
    elif name in ("layer_norm", "rms_norm"):
        shape = argument(1, "normalized_shape")
        yield Demand(first, "float", max(first.dim(), len(shape) + 1), dict(enumerate(shape, -len(shape))))
    elif name == "multi_head_attention_forward":
        for operand, key in zip(args[:3], "qkv", strict=True):
            weight = kwargs.get(f"{key}_proj_weight")
            yield Demand(operand, "float", 3, {-1: args[3] if weight is None else weight.shape[1]})
    elif name in _PRODUCTS:
        left, right = args[1:3] if name == "addmm" else args[:2]
        rank, inner = {"mm": 2, "bmm": 3}.get(name), -min(right.dim(), 2)
        yield Demand(left, "float", rank, {-1: right.shape[inner]}, is_fixed=right.dim() == 2)
        yield Demand(right, "float", rank, {inner: left.shape[-1]}, is_fixed=False)
    elif name == "stft":
        window = argument(1, "n_fft")
        yield Demand(first, "float", lengths={-1: 4 * window} if first.shape[-1] <= window else {})
    elif name in ("cross_entropy", "nll_loss"):
        yield Demand(argument(1, "target"), "integer", shape=(*first.shape[:1], *first.shape[2:]))
    elif (
        name.endswith("_loss") and name[:-5] in ("mse", "l1", "smooth_l1", "huber")
    ) or "binary_cross" in name:
        yield Demand(argument(1, "target"), "float", shape=tuple(first.shape))


def _convolved(signal: torch.Tensor, weight: torch.Tensor, groups: int, stride: Any, name: str) -> Demand:
    is_transposed = "transpose" in name
    channels = weight.shape[0] if is_transposed else weight.shape[1] * groups
    side = None
    if is_transposed:
        # A generator's first layer spreads a single position.
        side = 1 if stride in ((1, 1), (1, 1, 1)) and weight.shape[-1] > 3 else 8
    elif weight.dim() == 3:
        side = 64 if weight.shape[-1] < 8 else 4096
    elif channels > 16:
        side = 16 if weight.dim() == 4 else 8  # So many channels are a map from deep inside a network.
    return Demand(signal, "float", weight.dim(), {1: channels}, is_signal=True, side=side)
