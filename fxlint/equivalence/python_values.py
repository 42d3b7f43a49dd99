"""Numbers on their way between Python and tensors, which no op shows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxlint.equivalence.lifting import Lifting
from fxlint.equivalence.noise import was_rounded_to_single
from fxlint.equivalence.shadows import has_twin, is_float, widest
from fxlint.torch_compat.dispatch import plain_torch
from fxlint.torch_compat.kernels import without_onednn

_FROM_PYTHON = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}
"""The functions that build a tensor from Python data, with the position of that data."""
_TO_NUMPY = {"numpy", "__array__", "__dlpack__"}


class PythonValues(TorchFunctionMode):
    """Keeps them wide where it can, and says where it cannot."""

    def __init__(self, lifting: Lifting) -> None:
        super().__init__()
        self._lifting = lifting

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # oneDNN's fused LSTM has no float64 backward pass.
        with without_onednn() if name == "lstm" else nullcontext():
            result = func(*args, **kwargs)
        if name == "tolist" and has_twin(args[0]):
            with plain_torch():
                return self._lifting.values_of(args[0]).tolist()
        if name in _TO_NUMPY and is_float(args[0]):
            self._lifting.note_unlifted("a tensor leaves torch, so what is computed from it is not lifted")
        elif name in _FROM_PYTHON and has_twin(result):
            data = args[_FROM_PYTHON[name]] if len(args) > _FROM_PYTHON[name] else kwargs.get("data")
            if _is_exact(data):
                with plain_torch():
                    wide = torch.tensor(data, dtype=widest(result.dtype), device=result.device)
                    self._lifting.shadows.write(result, wide, keep=True)
        return result


def _is_exact(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return all(map(_is_exact, data))
    return isinstance(data, int | float | complex) and not was_rounded_to_single(data)
