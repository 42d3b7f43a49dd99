"""A precision plan, and the model that it makes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from fxlint.errors import UsageError
from fxlint.finding import Location
from fxlint.torch_compat.dispatch import map_leaves

Verdict = Literal["proven", "fits", "overflows"]
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Layer:
    """One module's own ops. For a container these are the ops between its layers, such as a residual sum."""

    module: str
    verdict: Verdict
    """`proven`: no input can overflow it. `fits`: these batches do not. `overflows`: they do."""
    bound: float | None
    peak: float
    margin: float
    """How many times the peak fits into the dtype."""
    kind: str
    """The module's class."""
    op: str
    """The op that reaches the peak."""
    location: Location | None
    is_start: bool = False
    """Whether it overflows from operands that fit."""
    underflow: float = 0.0
    """The share of its nonzero results that the dtype rounds to 0."""


@dataclass(frozen=True)
class Casts:
    """Which modules hold narrow weights, and what is cast on the way into and out of each."""

    dtype: torch.dtype
    narrow: frozenset[str] = frozenset()
    inputs: Mapping[str, torch.dtype] = field(default_factory=dict)
    outputs: Mapping[str, torch.dtype] = field(default_factory=dict)

    @property
    def is_for_storage(self) -> bool:
        """No kernel takes plain float8. Weights and inputs are rounded to it, and multiplied in float32."""
        return self.dtype.itemsize == 1

    def hook(self, model: nn.Module) -> None:
        for path, dtype in self.inputs.items():
            model.get_submodule(path).register_forward_pre_hook(partial(cast_inputs, dtype), with_kwargs=True)
        for path, dtype in self.outputs.items():
            model.get_submodule(path).register_forward_hook(partial(cast_outputs, dtype))


@dataclass(frozen=True, repr=False)
class PlanData:
    """The fields of a plan, apart from its rendering."""

    dtype: str
    layers: tuple[Layer, ...]
    """In running order."""
    keep: list[str]
    """The modules whose own weights and ops stay in float32. Their submodules are listed apart."""
    casts: Casts
    error: float
    """The planned model's largest difference from the float32 one, on the batches."""
    relative_error: float
    """The same as a share of the results' size, in the mean square."""
    kept_share: float
    """That of the weights which stay in float32."""
    bytes_before: int
    bytes_after: int
    batches: int
    assumptions: tuple[str, ...] = ()
    target: str = ""

    def apply(self, model: Model) -> Model:
        """Convert the float32 model in place, as `half` does. Its `state_dict` keeps its keys."""
        modules = dict(model.named_modules(remove_duplicate=False))
        casts = self.casts
        if missing := sorted({*casts.narrow, *casts.inputs, *casts.outputs} - modules.keys()):
            raise UsageError(f"the plan is for another model: this one has no module `{missing[0]}`")
        for module in (modules[path] for path in casts.narrow):
            for tensor in narrowed_tensors(module, casts):
                tensor.data = tensor.data.to(casts.dtype)
            if casts.is_for_storage:
                module.register_forward_pre_hook(partial(_store_weight_as, torch.float32))
                module.register_forward_hook(partial(_store_weight_as, casts.dtype), always_call=True)
        casts.hook(model)
        return model

    def __repr__(self) -> str:
        return f"<a {self.dtype} plan that keeps {len(self.keep)} of {len(self.layers)} modules in float32>"


def narrowed_tensors(module: nn.Module, casts: Casts) -> list[torch.Tensor]:
    own = [*nn.Module.parameters(module, recurse=False), *module.buffers(recurse=False)]
    return [
        each
        for each in own
        if each.is_floating_point() and (not casts.is_for_storage or each is module.weight)
    ]


def cast(value: Any, dtype: torch.dtype) -> Any:
    def one(leaf: Any) -> Any:
        if not (isinstance(leaf, torch.Tensor) and leaf.is_floating_point()):
            return leaf
        return leaf.to(dtype).float() if dtype.itemsize == 1 else leaf.to(dtype)

    return map_leaves(one, value)


def cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return cast((args, kwargs), dtype)


def cast_outputs(dtype: torch.dtype, module: nn.Module, args: Any, result: Any) -> Any:
    return cast(result, dtype)


def _store_weight_as(dtype: torch.dtype, module: Any, *_: Any) -> None:
    module.weight.data = module.weight.data.to(dtype)
