"""Ops on weightless tensors whose results have sizes that depend on values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxlint.sandbox.weightless.samples import selected_by
from fxlint.sandbox.weightless.tensors import has_no_values, mark_of
from fxlint.torch_compat.dispatch import Op, describe
from fxlint.torch_compat.layouts import Layouts, contiguous, result_layouts

_MASKS = (torch.bool, torch.uint8)


def masks_in(op: Op, args: Sequence[Any]) -> list[torch.Tensor]:
    """The masks by which an op indexes."""
    is_indexing = describe(op).name in ("index", "index_put", "_index_put_impl")
    return [each for each in args[1] if each is not None and each.dtype in _MASKS] if is_indexing else []


def selection_layouts(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Layouts:
    """Each mask selects the same number wherever it is used. Raises `NotImplementedError` for other ops."""
    name = describe(op).name
    if name == "nonzero" and not kwargs:
        return _of_shape([_count(args[0]), args[0].dim()], torch.int64)
    if name == "masked_select" and args[0].shape == args[1].shape and not kwargs:
        return _of_shape([_count(args[1])], args[0].dtype)
    if masks_in(op, args):
        indices = [position for index in args[1] for position in _as_positions(index)]
        return result_layouts(op, [args[0], indices, *args[2:]], kwargs)
    if name in ("index", "repeat_interleave"):
        return result_layouts(op, args, kwargs)
    raise NotImplementedError(name)


def check_indices(op: Op, args: Sequence[Any]) -> None:
    """Raise as the op's kernel would for an index that is out of range."""
    for index, axis, may_be_negative in _indices(describe(op).name, args):
        if index.numel() and mark_of(index) is None and args[0].dim():
            size = args[0].shape[axis]
            for end in map(int, index.aminmax()):
                if not -size * may_be_negative <= end < size:
                    raise IndexError(f"index {end} is out of bounds for dimension {axis} with size {size}")


def _indices(name: str, args: Sequence[Any]) -> Iterator[tuple[torch.Tensor, int, bool]]:
    if name == "embedding":
        yield args[1], 0, False
    elif name.startswith(("index", "_index", "gather", "scatter")):
        if isinstance(args[1], int):
            yield args[2], args[1], name == "index_fill"
            return
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in _MASKS
            if index is not None and not is_mask:
                yield index, axis, True
            axis += index.dim() if is_mask else 1


def _count(mask: torch.Tensor) -> int:
    return selected_by(mask) if has_no_values(mask) else int(mask.count_nonzero())


def _of_shape(shape: list[int], dtype: torch.dtype) -> Layouts:
    return Layouts((contiguous(shape, dtype),), None)


def _as_positions(index: torch.Tensor | None) -> list[torch.Tensor | None]:
    if index is None or index.dtype not in _MASKS:
        return [index]
    return [torch.empty(_count(index), dtype=torch.int64, device="meta")] * index.dim()
