"""A guarded module that can stand wherever the original did."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fxlint.finding import Unchecked
from fxlint.runtime import notices
from fxlint.torch_compat.training import REPLICATE, share_parallel_state

_M = TypeVar("_M", bound=nn.Module)
_REPLICAS = "the replicas of `nn.DataParallel`, which run uncompiled; use `DistributedDataParallel`"


def guarded_twin(model: _M, compiled: nn.Module, guard: Callable[[_M], _M]) -> _M:
    """A module of the same class that shares all state with `model`, and calls `compiled`.

    A wrapper would put its own name before each key of the `state_dict`. `guard` guards a copy alike.
    """
    kind = type(model)

    @torch.compiler.disable  # type: ignore[misc,untyped-decorator,unused-ignore]
    def call(self: _M, *args: Any, **kwargs: Any) -> Any:
        return compiled.forward(*args, **kwargs)  # This calls `model`, with its hooks.

    def replicate(self: _M) -> Any:
        """`compiled` would compute with the original's weights, and dynamo cannot run in many threads."""
        notices.log_gaps("unguarded", [Unchecked("op", _REPLICAS)])
        return getattr(model, REPLICATE)()

    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__call__": call,
        "__copy__": lambda self: guard(copy.copy(model)),
        "__deepcopy__": lambda self, memo: guard(copy.deepcopy(model, memo)),
        REPLICATE: replicate,
        # A checkpoint of the whole module opens without fxlint, as the plain module.
        "__reduce_ex__": lambda self, protocol: (copy.copy, (model,)),
    }
    twin: _M = object.__new__(type(kind)(kind.__name__, (kind,), members))  # type: ignore[misc,arg-type,unused-ignore]
    object.__setattr__(twin, "__dict__", model.__dict__)
    share_parallel_state(model, twin)
    return twin
