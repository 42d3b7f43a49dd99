"""`fxlint.plan_precision`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fxlint.capture.eager.peaks import Peak
from fxlint.errors import TargetError, UsageError
from fxlint.precision.measuring import Measurement
from fxlint.precision.plan import Casts, Layer, PlanData, narrowed_tensors
from fxlint.precision.proofs import Proofs, proofs_of
from fxlint.precision.search import Search
from fxlint.precision.shell import Shell
from fxlint.precision.text import render_plan
from fxlint.sandbox.weightless.tensors import is_made_up
from fxlint.spelling import quoted, suggest
from fxlint.targets.signatures import Call, as_call, name_of
from fxlint.witness.search import really_running

DTYPES = {
    "float16": "float16", "fp16": "float16", "half": "float16", "bfloat16": "bfloat16", "bf16": "bfloat16",
    "float8": "float8_e4m3fn", "fp8": "float8_e4m3fn", "float8_e4m3fn": "float8_e4m3fn",
    "float8_e5m2": "float8_e5m2",
}  # fmt: skip
_MOST_BATCHES = 10_000

OnProgress = Callable[[int, int, str], None]
"""Is told how many steps of how many are done, and what is under way."""


class Plan(PlanData):
    """Each layer's verdict, and the modules to keep in float32. `str` gives the report."""

    def __str__(self) -> str:
        return render_plan(self).plain


def plan_precision(model: nn.Module, batches: Iterable[Any], dtype: str | torch.dtype = "float16") -> Plan:
    """Find the layers of a float32 checkpoint that `dtype` cannot hold, and a plan that keeps them wide.

    The model is run in eval mode, and is left as it was. `plan.apply(model)` converts it.

    Args:
        model: A module with its real weights, in float32.
        batches: Typical inputs, each a tuple of arguments, a lone tensor, or a dict of keyword arguments.
        dtype: `"float16"`, `"bfloat16"` or `"float8"`.

    Raises:
        FxlintError: If a batch does not fit the model, its weights are not real, or no plan works.
    """
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise UsageError("`batches` takes a list of batches, as in `plan_precision(model, [(x, mask)])`")
    calls = []
    for number, batch in enumerate(batches, 1):
        if (found := as_call(batch)) is None:
            raise UsageError(
                f"batch {number} must be a tuple, a list, a dict or a tensor, not {type(batch).__name__}"
            )
        if number > _MOST_BATCHES:
            raise UsageError(f"there are more than {_MOST_BATCHES:,} batches; a few typical ones are enough")
        calls.append(found)
    return make_plan(model, calls, dtype_of(dtype))


def dtype_of(name: object) -> torch.dtype:
    word = str(name).removeprefix("torch.").lower()
    if word not in DTYPES:
        raise UsageError(
            f"cannot plan for `{name}`{suggest(word, ['float16', 'bfloat16', 'float8'], 'it takes')}"
        )
    dtype: torch.dtype = getattr(torch, DTYPES[word])
    return dtype


def make_plan(
    model: Any, batches: Sequence[Call], dtype: torch.dtype, on_progress: OnProgress = lambda *_: None
) -> Plan:
    _refuse_unfit(model, batches)
    steps, count = 2 * len(batches) + 1, len(batches)
    with really_running():
        done = iter(range(1, steps))
        on_progress(0, steps, "float32")
        measured = Measurement(model, batches, dtype, lambda: on_progress(next(done), steps, "float32"))
        search = Search(model, batches, dtype, measured)
        casts = search.run(lambda: on_progress(count + len(search.results), steps, "trying the plan"))
    on_progress(steps - 1, steps, "proving bounds")
    proofs = proofs_of(Shell(model, casts), batches[0], search.spots)
    modules = dict(model.named_modules())
    assumptions = [
        "eval mode",
        f"nothing is proven, as {proofs.obstacle}"
        if proofs.obstacle
        else "proofs are for finite inputs of the first batch's shapes",
    ]
    if passed := sorted(search.saturating):
        assumptions.append(
            f"an overflow inside {quoted(passed, limit=3)} is harmless, as it changes no result"
        )
    error, relative_error = _errors(search.results, measured.results)
    kept_share, bytes_before, bytes_after = _memory(model, casts)
    return Plan(
        str(dtype).removeprefix("torch."),
        tuple(_layers(modules, measured, search, proofs, torch.finfo(dtype))),
        sorted(search.keep, key=list(modules).index),
        casts,
        error,
        relative_error,
        kept_share,
        bytes_before,
        bytes_after,
        count,
        tuple(assumptions),
        name_of(model).removesuffix(".forward"),
    )


def _refuse_unfit(model: Any, batches: Sequence[Call]) -> None:
    if not isinstance(model, nn.Module):
        what = "a class; pass an instance with its weights loaded" if isinstance(model, type) else "not one"
        raise UsageError(f"a plan is for a module, and `{name_of(model)}` is {what}")
    if not batches:
        raise UsageError("there is no batch to run the model on")
    for name, each in model.named_parameters():
        if nn.parameter.is_lazy(each) or each.is_meta or is_made_up(each):
            raise TargetError(
                f"`{name}` has no real values, and a plan holds only for the weights that it has seen\n"
                "help: load the checkpoint in the function that builds the model"
            )
        if each.is_floating_point() and each.dtype is not torch.float32:
            dtype = str(each.dtype).removeprefix("torch.")
            raise TargetError(f"`{name}` is {dtype} already\nhelp: load the model in float32")


def _layers(
    modules: Mapping[str, nn.Module],
    measured: Measurement,
    search: Search,
    proofs: Proofs,
    limits: torch.finfo,
) -> Iterator[Layer]:
    limit = limits.max
    own: dict[str, list[Peak]] = {}
    for spot, peak in measured.peaks.items():
        if spot in search.spots and not (spot[0] in search.saturating and peak.size > limit):
            own.setdefault(spot[0], []).append(peak)
    for path, peaks in own.items():
        start = next((each for each in peaks if each.size > limit >= each.given), None)
        top, bound = max(peaks, key=lambda each: each.size), proofs.bounds.get(path, math.inf)
        # The bound is on the narrow results, which float32's may pass by a rounding. Past that it does not
        # apply, as for a batch of other shapes.
        bound = max(bound, top.size) if top.size <= bound * (1 + 4 * limits.eps) else math.inf
        yield Layer(
            path,
            "overflows" if top.size > limit else "proven" if bound <= limit else "fits",
            bound if bound < 1e38 else None,
            top.size,
            limit / top.size if top.size else math.inf,
            type(modules[path]).__name__,
            (start or top).op,
            (start or top).site.location,
            start is not None,
            measured.underflow(path),
        )


def _errors(
    results: Sequence[Mapping[str, torch.Tensor]], wanted: Sequence[Mapping[str, torch.Tensor]]
) -> tuple[float, float]:
    pairs = [
        (each[name], exact)
        for each, truth in zip(results, wanted, strict=True)
        for name, exact in truth.items()
    ]
    if not pairs or any(a.shape != b.shape for a, b in pairs):
        return math.nan, math.nan
    given, exact = (torch.cat(each).double() for each in zip(*pairs, strict=True))
    kept = exact.abs() < 1e30  # Not a mask.
    difference = (given - exact)[kept]
    if not difference.numel():
        return math.nan, math.nan
    return float(difference.abs().max()), float(difference.norm() / exact[kept].norm().clamp(min=1e-30))


def _memory(model: nn.Module, casts: Casts) -> tuple[float, int, int]:
    """The share of the weights that stay in float32, and their bytes before and after."""
    weights = {
        id(each): each.numel() for each in torch.nn.Module.parameters(model) if each.is_floating_point()
    }
    narrowed = {
        id(each) for path in casts.narrow for each in narrowed_tensors(model.get_submodule(path), casts)
    }
    total, narrow = sum(weights.values()), sum(weights.get(each, 0) for each in narrowed)
    return 1 - narrow / total if total else 0, 4 * total, 4 * total - narrow * (4 - casts.dtype.itemsize)
