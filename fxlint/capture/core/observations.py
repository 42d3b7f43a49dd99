"""The real values of a recording's nodes, kept for explaining a failure on the example."""

from __future__ import annotations

import torch
from torch import fx

from fxlint.capture.core.graph import info_of
from fxlint.sandbox.weightless.tensors import is_made_up
from fxlint.torch_compat.dispatch import plain_torch
from fxlint.torch_compat.wrappers import is_opaque

_LARGEST_SPARSE = 1 << 24


class Observations:
    def __init__(self) -> None:
        self.tensors: dict[fx.Node, torch.Tensor] = {}

    def note(self, tensor: torch.Tensor, node: fx.Node) -> None:
        """The first sight of a node counts. It is copied, since the program may write over it."""
        if node not in self.tensors and not info_of(node).has_many_results and _is_readable(tensor):
            with plain_torch():
                self.tensors[node] = _elements(tensor).to("cpu", copy=True)


def has_non_finite(tensor: torch.Tensor, *, only_nan: bool = False) -> bool:
    """Whether a tensor is seen to hold NaN or inf."""
    is_float = tensor.is_floating_point() or tensor.is_complex()
    if not (is_float and (tensor.is_nested or _is_readable(tensor))):
        return False
    with plain_torch():
        values = _elements(tensor)
        return not values.sum().isfinite() and bool(
            (values.isnan() if only_nan else ~values.isfinite()).any()
        )


def _is_readable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_small = tensor.layout is torch.strided or (not tensor.is_nested and tensor.numel() <= _LARGEST_SPARSE)
    return (
        is_plain
        and is_small
        and not (is_opaque(tensor) or tensor.is_quantized or tensor.is_meta or is_made_up(tensor))
    )


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """The values, as a plain dense tensor on which every op runs."""
    tensor = tensor.detach().contiguous().values() if tensor.is_nested else tensor.detach().to_dense()
    return widened(tensor.as_subclass(torch.Tensor))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Few ops take float8 or complex32."""
    if tensor.dtype is torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor
