"""Tensors with shapes and no values, on which even the ops that look at values can run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fxlint.torch_compat.dispatch import (
    DispatchMode,
    Op,
    describe,
    leaves_with_paths,
    map_leaves,
    storage_id,
    without_modes,
)

_MASKS = (torch.bool, torch.uint8)


class Fakes(DispatchMode):
    """Makes up what depends on values: a mask selects everything, and a number is 1."""

    def __init__(self) -> None:
        super().__init__()
        # Without a `ShapeEnv`, so that nothing here can become a guard.
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, static_shapes=True)
        self.real_shapes: Sequence[Sequence[int]] | None = None
        """The shapes that the results of the next op had in the real run, if they are known."""
        self._counts: dict[int, tuple[torch.Tensor, int]] = {}
        """By storage: how many elements a mask selects, or the number in a count."""

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._mode, self:
            yield

    def tensor(
        self, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        with without_modes(), self._mode:
            if strides is None:
                return torch.empty(shape, dtype=dtype, device=device)
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        info = describe(func)
        first = args[0] if args else None
        if info.name == "clone" and not isinstance(first, FakeTensor):
            with without_modes():  # The recorder keeps a copy of each literal.
                return func(*args, **kwargs)
        if not (isinstance(first, FakeTensor) and first.fake_mode is self._mode):
            return func(*args, **kwargs)
        if info.name in ("item", "_local_scalar_dense"):
            return self._number(first)
        if info.name == "count_nonzero" and len(args) == 1 and not kwargs:
            total = self.tensor([], None, torch.int64, first.device)
            self._counts[storage_id(total)] = total, self._count(first)
            return total
        if info.name == "index":
            return self._index(func, *args)
        if info.has_dynamic_shape and kwargs.get("output_size") is None:
            return self._selection(func, args, kwargs)
        return func(*args, **kwargs)

    def _number(self, tensor: FakeTensor) -> Any:
        if tensor.constant is not None:
            with without_modes():
                return tensor.constant.item()
        if storage_id(tensor) in self._counts:
            return self._count(tensor)
        return True if tensor.dtype is torch.bool else 1.0 if tensor.is_floating_point() else 1

    def _count(self, mask: torch.Tensor) -> int:
        return self._counts.get(storage_id(mask), (mask, mask.numel()))[1]

    def _index(self, func: Op, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
        masks = [each for each in indices if each is not None and each.dtype in _MASKS]

        def selecting(count: int) -> Any:
            positions: list[torch.Tensor | None] = []
            for index in indices:
                if index is not None and index.dtype in _MASKS:
                    positions += [self.tensor([count], None, torch.int64, index.device)] * index.dim()
                else:
                    positions.append(index)
            return func(x, positions)

        if not masks:
            return func(x, indices)
        if self.real_shapes is None:
            return selecting(self._count(masks[0]))
        shape = tuple(self.real_shapes[0])
        count = next(size for size in shape if selecting(size).shape == shape)
        self._counts.update({storage_id(mask): (mask, count) for mask in masks})
        return selecting(count)

    def _selection(self, func: Op, args: Any, kwargs: Any) -> Any:
        """An op such as `nonzero` or `unique`, whose sizes come from the real run or from tensors of ones."""
        name, device = describe(func).name, args[0].device
        mask = {"nonzero": args[0], "masked_select": args[-1]}.get(name)
        if mask is not None:
            if self.real_shapes is not None:
                self._counts[storage_id(mask)] = mask, self.real_shapes[0][0]
            if name == "nonzero":
                return self.tensor([self._count(mask), mask.dim()], None, torch.int64, device)
            if self.real_shapes is not None or mask.shape == args[0].shape:
                return self.tensor([self._count(mask)], None, args[0].dtype, device)

        def ones(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor)
            return torch.ones(value.shape, dtype=value.dtype) if is_tensor else value

        with without_modes():
            made_up = func(*map_leaves(ones, args), **map_leaves(ones, kwargs))
        shapes = iter(self.real_shapes or [each.shape for _, each in leaves_with_paths(made_up)])
        return map_leaves(lambda each: self.tensor(next(shapes), None, each.dtype, device), made_up)
