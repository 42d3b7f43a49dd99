"""Data-dependent sizes in a live run: symbolic in the graph, and plain for the program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxlint.capture.core.graph import Type
from fxlint.capture.core.symbols import Symbols
from fxlint.capture.live.memory import WeakTable
from fxlint.domain.dtypes import dtype_named
from fxlint.torch_compat.dispatch import Op, describe, map_leaves


class SizesAside(Symbols):
    """Keeps each tensor's symbolic sizes in a table. Carriers exist only while a shape is worked out."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._sizes = WeakTable()

    def sizes_of(self, tensor: Any) -> Sequence[Any] | None:
        """The sizes of a tensor, if any of them is symbolic."""
        sizes: Sequence[Any] | None = self._sizes.get(tensor) if self.in_use else None
        return sizes

    def any_in(self, values: Sequence[Any]) -> bool:
        return self.in_use and any(
            self.any_in(each) if isinstance(each, list | tuple) else self.sizes_of(each) for each in values
        )

    def type_of(self, tensor: torch.Tensor) -> Type:
        if (sizes := self.sizes_of(tensor)) is None:
            return super().type_of(tensor)
        return dtype_named(tensor.dtype), tuple(map(self._torch.expression_of, sizes))

    def follow(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], results: list[Any]) -> None:
        """Work out the sizes of an op's results from those of its arguments."""
        args, kwargs = map_leaves(self._carried, (list(args), kwargs))
        name = describe(op).name
        if name in ("view", "_unsafe_view", "expand") and isinstance(args[1], list):
            args[1] = (self._expanded if name == "expand" else self._viewed)(args[0].shape, args[1])
        for result, carrier in zip(results, self.wrap_results(op, args, kwargs, results), strict=True):
            if carrier is not result:
                self._sizes.set(result, tuple(carrier.shape))

    def note(self, tensor: torch.Tensor, sizes: Sequence[Any] | None) -> None:
        self._sizes.set(tensor, sizes if self.is_symbolic(sizes) else None)

    def _carried(self, value: Any) -> Any:
        sizes = self.sizes_of(value)
        return value if sizes is None else self.wrap(value, sizes)

    # Torch's composite ops spell out the sizes that they see, which here are plain numbers.

    def _expanded(self, old: Sequence[Any], new: list[Any]) -> list[Any]:
        added = len(new) - len(old)
        kept = (-1 if self.plain(was) == size else size for was, size in zip(old, new[added:], strict=True))
        return [*new[:added], *kept]

    def _viewed(self, old: Sequence[Any], new: list[Any]) -> list[Any]:
        has_rows = self.is_symbolic(old[:1]) and not self.is_symbolic(old[1:]) and self.plain(old[0])
        keeps_rows = has_rows and new and 0 not in new and -1 not in new and not new[0] % self.plain(old[0])
        return [-1, *new[1:]] if keeps_rows else new
