"""Runs a model on a candidate, and notes which input reached which call. Nothing is left changed."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fxlint.capture.core.compiling import without_compiling
from fxlint.sandbox.isolation import sandboxed
from fxlint.sandbox.state import State
from fxlint.sandbox.structure import module_behind
from fxlint.sandbox.undo import Undo, UndoingWrites
from fxlint.sandbox.weightless import costs
from fxlint.sandbox.weightless.mode import Sparing
from fxlint.source.executed import noting_files
from fxlint.targets.inference.demands import Demand, demands_of
from fxlint.targets.signatures import Call
from fxlint.torch_compat.dispatch import (
    map_leaves,
    tensors_among,
)

_MAX_CALLS = 50_000
_WITH_A_DOMAIN = {
    "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "__pow__", "acos", "arccos", "asin", "arcsin",
    "atanh", "arctanh", "acosh", "logit", "erfinv", "xlogy", "kl_div",
}  # fmt: skip
_ROUNDING = {"round", "floor", "long", "int", "to"}
_ARITHMETIC = {"add", "sub", "mul", "div", "rsub"}
_COMPARING = {"eq", "ne", "__eq__", "__ne__", "unique", "isin"}


@dataclass(frozen=True)
class Origin:
    inputs: frozenset[str] = frozenset()
    unmixed: frozenset[str] = frozenset()
    """The inputs that reach it without passing a weight."""


@dataclass
class TorchCall:
    """One call of a torch function."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def operands(self) -> list[torch.Tensor]:
        return tensors_among(*self.args, *self.kwargs.values())

    @property
    def demands(self) -> list[Demand]:
        return demands_of(self.name, self.args, self.kwargs)


@dataclass
class Outcome:
    error: Exception | None = None
    failed: TorchCall | None = None
    """The call that raised, unless Python code did."""
    last: TorchCall | None = None
    """The latest call that an input reached."""
    calls: int = 0
    places: set[tuple[Any, ...]] = field(default_factory=set)
    """The distinct calls that succeeded, which measure how far the model got."""
    used: dict[str, None] = field(default_factory=dict)
    """The inputs that were computed with, in order."""
    as_indices: set[str] = field(default_factory=set)
    compared: set[str] = field(default_factory=set)
    """The inputs that were tested for equality."""
    paired: set[str] = field(default_factory=set)
    """Those of them that were compared with each other or with a tensor, as labels are."""
    squares: set[int] = field(default_factory=set)
    """The sides of the square matrices that were computed from the inputs, as of each row with each."""
    confirmed: set[tuple[str, int]] = field(default_factory=set)
    """An input and a length, where the first weight that it met has that length."""
    out_of_domain: set[str] = field(default_factory=set)
    """The inputs whose values made a function such as `log` give NaN."""
    tolerated: list[Demand] = field(default_factory=list)
    """What torch let pass, though it is seldom meant: no batch axis, or a loss that broadcasts."""
    origins: Any = field(default_factory=WeakIdKeyDictionary)

    def origin(self, *tensors: torch.Tensor) -> Origin:
        found = [self.origins[tensor] for tensor in tensors if tensor in self.origins]
        if len(found) == 1:
            return found[0]  # type: ignore[no-any-return]
        inputs, unmixed = (each.inputs for each in found), (each.unmixed for each in found)
        return Origin(frozenset().union(*inputs), frozenset().union(*unmixed))


def probe(
    function: Callable[..., Any],
    call: Call,
    inputs: Mapping[str, Any],
    *,
    eval: bool,
    state: State | None = None,
) -> Outcome:
    """`inputs` has the arguments to follow, by name. `state` is the function's, as it is now."""
    outcome = Outcome()
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            outcome.origins[value] = Origin(frozenset({name}), frozenset({name}))
    if (apart := _with_lazy_layers_apart(function)) is not function:
        function, state = apart, None
    sparing = Sparing(costs.RECORDING, checks_indices=True)
    with (
        sandboxed(function, eval=eval, as_gpu=True, sparing=sparing, mute=True, state=state) as sandbox,
        without_compiling(),
    ):
        try:
            with UndoingWrites(sandbox.undo), _Following(outcome, sandbox.undo), noting_files():
                function(*call.args, **call.kwargs)
        except _RanLong:
            pass
        except Exception as error:
            outcome.error = error
    return outcome


def rejection(function: Callable[..., Any], call: Call, *, eval: bool) -> Exception | None:
    """What a model raises on these arguments, if anything."""
    return probe(function, fresh(call), {}, eval=eval).error


def fresh(call: Call) -> Call:
    """The arguments in containers of their own, since a run may add to them."""

    def writable(value: Any) -> Any:
        # A model may write to its argument, which autograd forbids on a leaf.
        return value.clone() if isinstance(value, torch.Tensor) and value.requires_grad else value

    return Call(*map_leaves(writable, (call.args, dict(call.kwargs))))


class _RanLong(BaseException):
    """The model has taken its inputs for so long that they must suit it."""


class _Following(TorchFunctionMode):
    def __init__(self, outcome: Outcome, undo: Undo) -> None:
        super().__init__()
        self._outcome, self._undo = outcome, undo
        self._ceilings: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outcome, step = (
            self._outcome,
            TorchCall(getattr(func, "__name__", "").partition(".")[0], args, kwargs or {}),
        )
        outcome.calls += 1
        if outcome.calls > _MAX_CALLS:
            raise _RanLong
        if step.name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
            self._undo.before_rebinding(args[0])
        operands = step.operands
        origin = outcome.origin(*operands)
        if origin.inputs:
            outcome.last = step
        outcome.failed = step
        result = func(*args, **step.kwargs)
        outcome.failed = None
        weight = next((id(each) for each in operands if isinstance(each, nn.Parameter)), None)
        caller = sys._getframe(1)
        outcome.places.add((caller.f_code, caller.f_lasti, weight))
        results = tensors_among(args[0] if step.name == "__setitem__" else result)
        if origin.inputs and results:
            if origin.unmixed:
                self._note_use(step, origin, results[0])
            for tensor in results:
                if _pairs_rows(tensor, [each for each in operands if outcome.origin(each).inputs]):
                    outcome.squares.add(len(tensor))
                outcome.origins[tensor] = origin if weight is None else Origin(origin.inputs)
        return result

    def _note_use(self, step: TorchCall, origin: Origin, result: torch.Tensor) -> None:
        outcome = self._outcome
        outcome.used |= dict.fromkeys(sorted(origin.unmixed))
        self._note_ceiling(step, result)
        if step.name.strip("_") in _ARITHMETIC and len(step.operands) == 2:
            small, large = sorted(step.operands, key=torch.Tensor.dim)
            mine, other = outcome.origin(small), outcome.origin(large)
            is_outer = small.dim() < large.dim() and result.numel() > max(small.numel(), large.numel())
            if is_outer and mine.unmixed and other.inputs and mine.inputs != other.inputs:
                outcome.tolerated.append(Demand(small, shape=tuple(large.shape)))
        if step.name in _COMPARING:
            outcome.compared |= origin.unmixed
            if step.name == "unique" or len(step.operands) > 1:
                outcome.paired |= origin.unmixed
        if step.name in _WITH_A_DOMAIN and _has_nan(result) and not any(map(_has_nan, step.operands)):
            outcome.out_of_domain |= origin.unmixed
        for demand in step.demands:
            if demand.kind == "integer":
                outcome.as_indices |= outcome.origin(demand.operand).unmixed
            if demand.is_fixed and not demand.has_wrong_rank:
                source = outcome.origin(demand.operand)
                if len(source.inputs) == 1:
                    outcome.confirmed |= set(itertools.product(source.unmixed, demand.lengths.values()))
            has_wrong_shape = demand.shape is not None and demand.operand.shape != demand.shape
            if (
                demand.has_wrong_rank
                or has_wrong_shape
                or (demand.kind == "integer" and demand.has_wrong_kind)
            ):
                outcome.tolerated.append(demand)

    def _note_ceiling(self, step: TorchCall, result: torch.Tensor) -> None:
        """An index that is clamped to a constant tells how long its table is meant to be."""
        ceilings = self._ceilings
        if step.name in ("clamp", "clip"):
            ceiling = step.args[2] if len(step.args) > 2 else step.kwargs.get("max")
            if type(ceiling) is int:
                ceilings[result] = ceiling
        elif step.name in _ROUNDING and step.args[0] in ceilings:
            ceilings[result] = ceilings[step.args[0]]
        elif step.name in ("gather", "index_select") and len(step.args) == 3 and step.args[2] in ceilings:
            table, axis, index = step.args
            if table.shape[axis] <= ceilings[index]:
                self._outcome.tolerated.append(Demand(table, lengths={axis: ceilings[index] + 1}))


def _with_lazy_layers_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """A lazy layer keeps the sizes of its first input, so each run needs its own."""
    if (owner := module_behind(function)) is None:
        return function
    tensors = [*owner.parameters(), *owner.buffers()]
    if not any(map(nn.parameter.is_lazy, tensors)):
        return function
    shared = {id(tensor): tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)}
    # Torch cannot deep-copy a lazy buffer.
    lazy = {
        id(each): type(each)().to(each.dtype) for each in tensors if isinstance(each, nn.UninitializedBuffer)
    }
    return copy.deepcopy(function, shared | lazy)


def _pairs_rows(result: torch.Tensor, operands: Sequence[torch.Tensor]) -> bool:
    """Whether a square matrix is made of two tensors that are not square, as `x @ y.T` is."""
    if result.dim() != 2 or len(operands) < 2 or any(each.is_nested for each in (result, *operands)):
        return False
    return result.shape[0] == result.shape[1] and all(each.shape != result.shape for each in operands)


def _has_nan(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and bool(tensor.isnan().any())
