"""A guarded module that can stand wherever the original did."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fxlint.torch_compat.training import share_parallel_state

_M = TypeVar("_M", bound=nn.Module)


def guarded_twin(model: _M, compiled: Callable[..., Any], guard: Callable[[_M], _M]) -> _M:
    """A module of the same class that shares all state with `model`, and calls `compiled`.

    A wrapper would put its own name before each key of the `state_dict`. `guard` guards a copy alike.
    """
    kind = type(model)

    @torch.compiler.disable  # type: ignore[misc,untyped-decorator,unused-ignore]
    def call(self: _M, *args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__call__": call,
        "__deepcopy__": lambda self, memo: guard(copy.deepcopy(model, memo)),
        # A checkpoint of the whole module opens without fxlint, as the plain module.
        "__reduce_ex__": lambda self, protocol: (copy.copy, (model,)),
    }
    twin: _M = object.__new__(type(kind)(kind.__name__, (kind,), members))  # type: ignore[misc,arg-type,unused-ignore]
    object.__setattr__(twin, "__dict__", model.__dict__)
    share_parallel_state(model, twin)
    return twin
