"""Runs `torch.cond`, `scan` and other higher-order ops as plain Python, so that each op in them is seen."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.flex_attention import flex_attention
from fxlint.capture.core.recorder import active_recorder
from fxlint.torch_compat import higher_order
from fxlint.torch_compat.higher_order import flatten
from fxlint.torch_compat.patches import replaced
from fxlint.torch_compat.wrappers import is_batched, is_transforming

Function = Callable[..., Any]


@contextmanager
def inlining_higher_order_ops() -> Iterator[None]:
    """Inline higher-order ops in the whole process. Without dynamo to prepare them, they would raise."""
    with higher_order.calls_going_to(_call), higher_order.flex_attention_on_any_device():
        yield


def _call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return higher_order.dispatch(op, *args, **kwargs)
    # Under `vmap`, the rows of a batch leave a loop at different times.
    is_uneven = op.name() == "while_loop" and any(map(is_batched, flatten(args)[0]))
    inlined = None if is_uneven else _INLINED.get(op.name())
    if inlined is not None and _takes(inlined, args, kwargs):
        return inlined(*args, **kwargs)
    run = partial(higher_order.dispatch, op, *args, **kwargs)
    recorder = None if is_transforming() else active_recorder()
    return recorder.run_higher_order(op, args, kwargs, run) if recorder else run()


def _takes(function: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the arguments fit. The ops are private, so another release of torch may pass others."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _cond(test: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    if not is_batched(test):
        return (if_true if _holds(test, if_true, if_false) else if_false)(*operands)
    # Under `vmap` each row takes its own side, so torch runs both.
    (trues, pack), (falses, _) = flatten(if_true(*operands)), flatten(if_false(*operands))
    return pack([torch.where(test.reshape(()).bool(), *pair) for pair in zip(trues, falses, strict=True)])


def _while_loop(test: Function, body: Function, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    result = None
    while _holds(flatten(test(*carried, *extra))[0][0], test, body):
        result = body(*carried, *extra)
        carried = flatten(result)[0]
    if result is not None:
        return result
    copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in carried]
    return higher_order.packed_for_loop(body, copies)


def _holds(test: Any, *functions: Function) -> bool:
    """A branch like that of an `if`, so the analysis comes back for its other side."""
    if (recorder := active_recorder()) is None:
        return bool(test)
    if isinstance(test, torch.SymBool):  # Torch's own questions about symbols are no branches.
        test = torch.scalar_tensor(test, dtype=torch.bool)  # type: ignore[arg-type,unused-ignore]
    # Branches are told apart by their frames, and one line can run many, as the call of a graph does.
    site = recorder.sites.here()
    frames = (*site.frames, *((code, 0) for code in map(_code_of, functions) if code))
    with replaced((recorder.sites, "fixed", replace(site, frames=frames))):
        return bool(test)


def _code_of(function: Any) -> Any:
    function = getattr(function, "__self__", function)
    if isinstance(function, fx.Interpreter):
        function = function.module
    return getattr(getattr(function, "forward", function), "__code__", None)


def _scan(combine: Function, init: Sequence[Any], xs: Sequence[Any], additional_inputs: Sequence[Any]) -> Any:
    carried, rows = list(init), []
    for slices in zip(*(x.unbind() for x in xs), strict=True):
        leaves, pack = flatten(combine(*carried, *slices, *additional_inputs))
        carried = leaves[: len(init)]
        rows.append(leaves[len(init) :])
    columns = zip(*rows, strict=True)
    return pack([*carried, *(None if each[0] is None else torch.stack(each) for each in columns)])


def _associative_scan(combine: Function, xs: Sequence[Any], additional_inputs: Sequence[Any]) -> Any:
    first = [x[:1] for x in xs]
    pack = flatten(combine(*first, *first, *additional_inputs))[1]
    return pack(higher_order.associative_scan(combine, xs, additional_inputs))


_INLINED: dict[str, Function] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda function, xs, extra, mutated_arg_indices="": _scan(function, [], xs, extra),
    "associative_scan": _associative_scan,
    "flex_attention": flex_attention,
    "invoke_subgraph": lambda function, _, *operands: function(*operands),
    "strict_mode": lambda function, operands: function(*operands),
    "hints_wrapper": lambda function, args, kwargs, hints: function(*args, **kwargs),
}
