"""The real values of a recording's nodes, kept for explaining a failure on the example."""

from __future__ import annotations

import torch
from torch import fx

from fxlint.capture.core.graph import info_of
from fxlint.sandbox.weightless.tensors import is_made_up
from fxlint.torch_compat.dispatch import plain_torch


class Observations:
    def __init__(self) -> None:
        self.tensors: dict[fx.Node, torch.Tensor] = {}

    def note(self, tensor: torch.Tensor, node: fx.Node) -> None:
        """The first sight of a node counts. It is copied, since the program may write over it."""
        if node not in self.tensors and not info_of(node).has_many_results and _is_readable(tensor):
            with plain_torch():
                self.tensors[node] = widened(tensor.detach().to("cpu", copy=True))


def has_non_finite(tensor: torch.Tensor) -> bool:
    """Whether a tensor is seen to hold NaN or inf."""
    if not (_is_readable(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        return False
    with plain_torch():
        values = widened(tensor.detach())
        return not (values.sum().isfinite() or values.isfinite().all())


def _is_readable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_made_up(tensor))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Few ops take float8 or complex32."""
    if tensor.dtype is torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor
