"""Telling from the Python stack on whose behalf an op runs."""

from __future__ import annotations

from enum import Enum, auto
from types import FrameType

from torch import nn

from fxlint.source.frames import module_of, outwards


class Caller(Enum):
    PROGRAM = auto()
    SETUP = auto()
    """Loading data or weights, or keeping a model's replicas alike."""
    BUILDER = auto()
    """Building, moving or initialising a model."""
    OPTIMIZER = auto()
    SCALER = auto()


_SETUP = ("torch.utils.data.", "torch.nn.init", "torch.serialization")
_PARALLEL = ("torch.nn.parallel.", "torch.distributed.fsdp")
_OPTIMIZER = ("torch.optim.", "torch.nn.utils.clip_grad")
_CHECKS = ("fxlint.analysis.", "fxlint.capture.eager.tracer", "fxlint.targets.", "fxlint.linter")
_BUILDING = {"__init__", "_apply", "apply", "load_state_dict"}


def caller_of(innermost: FrameType | None, *, looks_far: bool) -> Caller:
    """On whose behalf a frame runs. Without `looks_far`, only the torch code that called the op counts."""
    is_direct = True
    for frame in outwards(innermost):
        module, code = module_of(frame), frame.f_code
        # Further out, an optimizer may be running the whole step as its closure.
        is_direct &= module.startswith(("torch.", "fxlint.")) and code.co_name != "_call_impl"
        if not (is_direct or looks_far):
            break
        if is_direct and module.endswith("grad_scaler"):
            return Caller.SCALER
        if (is_direct and module.startswith(_OPTIMIZER)) or module.startswith(_CHECKS):
            return Caller.OPTIMIZER
        if (is_direct and module.startswith(_PARALLEL)) or (looks_far and module.startswith(_SETUP)):
            return Caller.SETUP
        if looks_far and code.co_name in _BUILDING and isinstance(frame.f_locals.get("self"), nn.Module):
            return Caller.BUILDER
    return Caller.PROGRAM
