"""The observers of `torch.ao`, recorded whole.

Taken apart they branch on their own start values, and one searches a histogram in a long Python loop.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch

from fxlint.capture.core.recorder import active_recorder
from fxlint.torch_compat.patches import Shared, replaced

_MODULE = "torch.ao.quantization.observer"
_CLASSES = (
    "MinMaxObserver", "MovingAverageMinMaxObserver", "PerChannelMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver", "HistogramObserver",
)  # fmt: skip
_CENTRES = {torch.quint8: 128, torch.uint8: 128, torch.uint16: 1 << 15}
"""The zero point of a symmetric grid, where it is not 0."""


def _inherits(observer: Any, *methods: str) -> bool:
    """Whether a subclass leaves these steps as torch has them."""
    return all(getattr(observer, each).__module__ == _MODULE for each in methods if hasattr(observer, each))


def _statistics(observer: Any) -> dict[str, torch.Tensor]:
    names = ("min_val", "max_val", "histogram")
    return {name: getattr(observer, name) for name in names if hasattr(observer, name)}


def _copy_with(observer: Any, eps: torch.Tensor, *statistics: torch.Tensor) -> Any:
    """An observer with buffers of its own, to which the recorder does not see the writes."""
    twin = copy.copy(observer)
    own = {name: each.clone() for name, each in zip(_statistics(observer), statistics, strict=True)}
    twin._buffers = observer._buffers | own | {"eps": eps}
    return twin


def _observing(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def observe(self: Any, x_orig: torch.Tensor) -> Any:
        recorder = active_recorder()
        is_standard = _inherits(self, "_forward", "reset_histogram", "_combine_histograms")
        if recorder is None or not is_standard or not recorder.symbols.plain(x_orig).numel():
            return forward(self, x_orig)

        def compute(x: torch.Tensor, _: float, *buffers: torch.Tensor) -> list[torch.Tensor]:
            forward(twin := _copy_with(self, *buffers), x)
            return list(_statistics(twin).values())

        before = _statistics(self)
        args = (x_orig.detach(), getattr(self, "averaging_constant", 0.0), self.eps, *before.values())
        after = recorder.record_whole("fxlint::observe", args, compute, None)
        for (name, old), new in zip(before.items(), after, strict=True):
            if old.shape == new.shape:
                old.copy_(new)
            else:
                setattr(self, name, new)
        return x_orig

    return observe


def _choosing(calculate: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(calculate)
    def choose_grid(self: Any) -> Any:
        recorder = active_recorder()
        if recorder is None or not _inherits(self, "_calculate_qparams", "_non_linear_param_search"):
            return calculate(self)

        def compute(*buffers: torch.Tensor) -> list[torch.Tensor]:
            return list(calculate(_copy_with(self, *buffers)))

        args = (self.eps, *_statistics(self).values())
        is_symmetric = self.qscheme in (torch.per_tensor_symmetric, torch.per_channel_symmetric)
        centre = _CENTRES.get(self.dtype, 0) * is_symmetric
        options = {"low": self.quant_min, "high": self.quant_max, "centre": centre}
        return tuple(recorder.record_whole("fxlint::choose_grid", args, compute, None, options))

    return choose_grid


def _wrapped_methods() -> AbstractContextManager[None]:
    # The package is deprecated, so it is left to the program to import it.
    classes = [getattr(sys.modules[_MODULE], name) for name in _CLASSES] if _MODULE in sys.modules else []
    wrappers = {"forward": _observing, "calculate_qparams": _choosing}
    own = [(cls, name) for cls in classes for name in wrappers if name in vars(cls)]
    return replaced(*((cls, name, wrappers[name](vars(cls)[name])) for cls, name in own))


keeping_observers_whole = Shared(_wrapped_methods)
