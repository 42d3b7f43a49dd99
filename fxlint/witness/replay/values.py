"""Tensors and other values as Python source."""

from __future__ import annotations

import base64
import dataclasses
import io
import math
import textwrap
import zlib
from collections.abc import Mapping
from pathlib import PurePath
from types import ModuleType
from typing import Any

import torch

from fxlint.sandbox.structure import tensors_in

_LARGEST_LITERAL = 64
_WIDTH = 88

UNPACK = """\
def unpacked(text):
    return torch.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), weights_only={is_plain})
"""


class Values:
    """What has no short spelling goes, packed, into a constant at the end of the file."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self.constants: list[str] = []
        self.is_plain = True
        """Whether all that is packed is tensors."""

    def source(self, value: Any, variables: Mapping[int, str]) -> str:
        """`variables` names the tensors that the test has made already, by id."""
        if isinstance(value, torch.Tensor):
            return variables.get(id(value)) or self.exactly(value)
        if type(value) is float and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype):
            return repr(value)
        if isinstance(value, PurePath | torch.device):
            return repr(str(value))
        if type(value) in (list, tuple):
            items = ", ".join(self.source(each, variables) for each in value)
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict:
            pairs = (
                f"{self.source(key, variables)}: {self.source(each, variables)}"
                for key, each in value.items()
            )
            return f"{{{', '.join(pairs)}}}"
        name = type(value).__name__
        if getattr(self._module, name, None) is type(value):
            if dataclasses.is_dataclass(value):
                fields = {
                    each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init
                }
                return f"code.{name}({self.arguments((), fields, variables)})"
            if isinstance(value, tuple):  # A named one.
                return f"code.{name}({self.arguments(value, {}, variables)})"
        self.is_plain = False
        return self.packed(value)

    def can_spell(self, value: Any) -> bool:
        """Whether the tensors in a value can be made on their own, and then put into it."""
        trial = Values(self._module)
        trial.source(value, {id(each): "x" for _, each in tensors_in(value)})
        return trial.is_plain

    def arguments(self, args: Any, kwargs: Mapping[str, Any], variables: Mapping[int, str]) -> str:
        named = (f"{name}={self.source(each, variables)}" for name, each in kwargs.items())
        return ", ".join([*(self.source(each, variables) for each in args), *named])

    def exactly(self, tensor: torch.Tensor) -> str:
        tensor = tensor.detach()
        if tensor.layout is not torch.strided or tensor.is_complex() or not tensor.numel():
            return self.packed(tensor.clone())
        first = tensor.flatten()[0]
        if tensor.dim() and bool((tensor == first).all()):
            return f"torch.full({tuple(tensor.shape)}, {self.source(first.item(), {})}{_dtype(tensor)})"
        if tensor.numel() > _LARGEST_LITERAL // (4 if tensor.is_floating_point() else 1):
            return self.packed(tensor.clone())
        lines = textwrap.wrap(self.source(tensor.tolist(), {}), _WIDTH, break_on_hyphens=False)
        items = lines[0] if len(lines) == 1 else "".join(f"\n    {line}" for line in lines)
        return f"torch.tensor({items}{_dtype(tensor)}{chr(10) * (len(lines) > 1)})"

    def alike(self, tensor: torch.Tensor) -> str:
        """A short expression for a tensor of the same kind."""
        tensor, shape = tensor.detach(), tuple(tensor.shape)
        if tensor.layout is not torch.strided or tensor.is_complex() or tensor.numel() < 2:
            return self.exactly(tensor)
        low, high = (end.item() for end in tensor.aminmax())
        is_whole = not tensor.is_floating_point() or torch.equal(tensor, tensor.round())
        if low == high or not math.isfinite(low + high) or (is_whole and tensor.numel() <= _LARGEST_LITERAL):
            return self.exactly(tensor)
        if is_whole:
            return f"torch.randint({int(low)}, {int(high) + 1}, {shape}{_dtype(tensor, torch.int64)})"
        if low < 0 < high and high - low > 4 * (spread := tensor.float().std().item()):
            factor = float(f"{spread:.1g}")
            return f"torch.randn({shape}{_dtype(tensor)})" + f" * {factor!r}" * (factor != 1)
        # The ends move inward, since beyond the example's the values may not be valid.
        low, high = _rounded(low, math.ceil), _rounded(high, math.floor)
        return (
            f"torch.empty({shape}{_dtype(tensor)}).uniform_({low!r}, {high!r})"
            if low < high
            else self.exactly(tensor)
        )

    def packed(self, value: Any) -> str:
        torch.save(value, file := io.BytesIO())
        text = base64.b64encode(zlib.compress(file.getvalue(), 9)).decode()
        name = f"DATA_{len(self.constants) + 1}"
        lines = "\n".join(textwrap.wrap(text, _WIDTH))
        self.constants.append(f'{name} = """\n{lines}\n"""\n')
        return f"unpacked({name})"


def _dtype(tensor: torch.Tensor, *implied: torch.dtype) -> str:
    is_implied = tensor.dtype in (implied or (torch.float32, torch.int64, torch.bool))
    return "" if is_implied else f", dtype={tensor.dtype}"


def _rounded(value: float, direction: Any) -> float:
    unit = 10.0 ** (math.floor(math.log10(abs(value))) - 2) if value else 1.0
    return float(f"{direction(value / unit) * unit:.3g}")
