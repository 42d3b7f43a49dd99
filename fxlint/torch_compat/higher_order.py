"""Torch's higher-order ops, which take functions as arguments: `cond`, `scan`, `flex_attention`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _pytree

from fxlint.torch_compat.patches import replaced

_CALL: Callable[..., Any] = torch._ops.HigherOrderOperator.__call__


def calls_going_to(handler: Callable[..., Any]) -> AbstractContextManager[None]:
    """Give `handler` each higher-order op with its arguments, before any mode or autograd sees it."""
    return replaced((torch._ops.HigherOrderOperator, "__call__", handler))


def dispatch(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a higher-order op as torch does."""
    return _CALL(op, *args, **kwargs)


def flex_attention_on_any_device() -> AbstractContextManager[None]:
    """Torch refuses `flex_attention` on CPU tensors that require gradient."""
    from torch.nn.attention import flex_attention

    return replaced((flex_attention, "_validate_device", lambda *_: None))


def associative_scan(combine: Callable[..., Any], xs: Sequence[Any], extra: Sequence[Any]) -> list[Any]:
    """Torch's own algorithm, which combines slices along the first axis."""
    from torch._higher_order_ops.associative_scan import generic_associative_scan

    return list(generic_associative_scan(combine, list(xs), additional_inputs=extra))  # type: ignore[no-untyped-call,unused-ignore]


def flatten(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves of nested containers, and a function that packs other leaves in the same way."""
    leaves, spec = _pytree.tree_flatten(tree)
    return leaves, spec.unflatten


def packed_for_loop(body: Callable[..., Any], carried: Sequence[Any]) -> Any:
    """The carried values in the containers that `while_loop` took them out of."""
    spec = inspect.getclosurevars(body).nonlocals.get("in_spec") if inspect.isfunction(body) else None
    return spec.unflatten(carried)[0] if isinstance(spec, _pytree.TreeSpec) else tuple(carried)


def safe_softmax(scores: torch.Tensor) -> torch.Tensor:
    """A softmax over the last axis that gives zeros for a row of -inf."""
    return torch._safe_softmax(scores, -1)
