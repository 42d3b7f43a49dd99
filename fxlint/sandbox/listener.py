"""The recorder as the sandbox sees it: stand-ins for a GPU tell it what no op shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from fxlint.torch_compat.cast_policy import Refusal
from fxlint.torch_compat.patches import PerThread


class Listener(Protocol):
    def on_example(self, value: Any) -> Any:
        """A symbolic size or tensor as the example has it."""

    def record_attention(
        self, compute: Callable[..., torch.Tensor], args: Sequence[Any], options: dict[str, Any] | None = None
    ) -> torch.Tensor:
        """Record `compute` as one node. `args` are all those of `scaled_dot_product_attention`."""

    def record_whole(
        self, name: str, args: Sequence[Any], compute: Callable[..., Any], shapes: Sequence[Any] | None
    ) -> Any:
        """Record `compute(*args)` as one node, whose results have these shapes."""

    def record_refusal(self, refusal: Refusal) -> None:
        """Record an op that CUDA would not run."""


listener: PerThread[Listener | None] = PerThread(None)
"""The recorder that is taking down this thread's ops."""
