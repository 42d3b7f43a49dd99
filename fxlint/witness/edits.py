"""Changes to the example. Each is a line of Python, so a test file can repeat exactly what was tried."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch

from fxlint.spelling import number
from fxlint.witness.space import Variable
from fxlint.witness.trial import Tensors

_FACTORS = (4, 16, 100, 1000)
_WEIGHT_FACTORS = (4, 16, 64, 256)
_WEIGHT_SHIFTS = (4, 20, 120)


class Kind(Enum):
    FILL = auto()
    """Part of a tensor takes one of its landmarks."""
    EDGE = auto()
    EXTREME = auto()
    GROW = auto()
    FLATTEN = auto()
    """Its elements become equal, or nearly."""
    DROP = auto()
    """One id no longer occurs."""
    REPEAT = auto()
    """Part of it equals another part, or another tensor."""
    SPREAD = auto()


@dataclass(frozen=True)
class Edit:
    kind: Kind
    names: tuple[str, ...]
    """The tensors that `{0}`, `{1}` and so on stand for in the code. It writes to `{0}`."""
    code: str
    text: str
    """What holds afterwards, to follow "fails when"."""
    value: Any = None
    milder: tuple[Edit, ...] = field(default=(), compare=False)

    def apply(self, tensors: dict[str, torch.Tensor]) -> None:
        tensors[self.names[0]] = tensors[self.names[0]].detach().clone()
        variables = {f"x{position}": tensors[name].detach() for position, name in enumerate(self.names)}
        exec(self.code.format(*variables), {"torch": torch}, variables)


def applied(
    edits: Iterable[Edit], tensors: Tensors, variables: Sequence[Variable]
) -> dict[str, torch.Tensor] | None:
    """The tensors that some edits change, unless none does or one leaves its range."""
    after = dict(tensors)
    try:
        for edit in edits:
            edit.apply(after)
    except (RuntimeError, IndexError):  # The value does not fit the dtype, or the part does not exist.
        return None
    changed = [each for each in variables if not _is_same(after[each.name], tensors[each.name])]
    is_valid = changed and all(each.allows(after[each.name]) for each in changed)
    return {each.name: after[each.name] for each in changed} if is_valid else None


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or bool(((a == b) | ((a != a) & (b != b))).all())


def joined(texts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def edits_of(variable: Variable, others: Sequence[Variable]) -> Iterator[Edit]:
    """The smaller changes of each kind come first."""
    x = variable.example
    for value in (*variable.landmarks, *[math.nan] * variable.may_be_nan):
        yield from _fills(variable, value, Kind.FILL)
    if not x.is_floating_point() and x.dtype is not torch.bool:
        yield from _of_ids(variable)
    yield from _repeats(variable, others)
    # Data that fills most of [-1, 1] is likely scaled to that, and may be wrong beyond it.
    is_scaled = x.is_floating_point() and 0.5 < x.abs().max() <= 1
    for end in (1.0, -1.0) if is_scaled else ():
        if end not in variable.landmarks:
            yield from _fills(variable, end, Kind.EDGE)
    for end in (variable.high, variable.low):
        if end not in variable.landmarks:
            yield from _fills(variable, end, Kind.EXTREME)
    if x.is_floating_point() and not variable.is_whole:
        yield from _of_floats(variable)


def _fills(variable: Variable, value: Any, kind: Kind) -> Iterator[Edit]:
    """An extreme value comes with lesser ones, which make for a more telling failure if they are enough."""
    is_mask = variable.example.dtype is torch.bool
    lesser = [type(value)(math.copysign(10**power, value)) for power in range(13) if 10**power < abs(value)]
    for region, is_single in _regions(variable.example.shape):

        def fill(value: Any, region: str = region, is_single: bool = is_single) -> Edit:
            spoken = str(bool(value)).lower() if is_mask else number(value)
            written = "torch.nan" if value != value else repr(bool(value) if is_mask else value)
            text = f"`{variable.name}{region}` is {'' if is_single else 'all '}{spoken}"
            return Edit(kind, (variable.name,), f"{{0}}{region or '[...]'} = {written}", text, value)

        yield replace(fill(value), milder=tuple(map(fill, lesser)) if kind is Kind.EXTREME else ())


def _regions(shape: Sequence[int]) -> Iterator[tuple[str, bool]]:
    """Subscripts, each with whether it picks a single element."""
    rank = len(shape)
    regions = [", ".join("0" * rank), "0", "-1"] if rank else []
    if rank > 1:
        half = max(shape[1] // 2, 1)
        regions += ["0, 0", f"0, :{half}", f"0, {half}:", "0, 1:", ":, 0", ":, -1"]
    if rank > 2:
        regions += ["..., 0", "..., -1"]
    if rank:
        regions += ["1:", f"{max(shape[0] // 2, 1)}:"]
    for region in dict.fromkeys(regions):
        yield f"[{region}]", not {":", "."} & set(region) and region.count(",") == rank - 1
    yield "", not rank


def _of_ids(variable: Variable) -> Iterator[Edit]:
    name, x = variable.name, variable.example
    present = x.unique().tolist()
    for absent in dict.fromkeys((*present[:-3:-1], *present[:2])) if len(present) > 1 else ():
        instead = next(each for each in present if each != absent)
        code = f"{{0}}[{{0}} == {absent}] = {instead}"
        yield Edit(Kind.DROP, (name,), code, f"no element of `{name}` is {absent}", absent)
    common = present[len(present) // 2]
    yield Edit(Kind.FLATTEN, (name,), f"{{0}}[...] = {common}", f"`{name}` is all {common}", common)
    if x.dim():
        code = f"{{0}}[...] = torch.arange({x.shape[-1]})"
        yield Edit(Kind.SPREAD, (name,), code, f"the elements of `{name}` all differ")
    room = variable.high - present[-1]
    for shift in sorted({room >> bits for bits in (32, 24, 16, 8, 0)} - {0}) if variable.only is None else ():
        text = f"`{name}` reaches {number(present[-1] + shift)}"
        yield Edit(Kind.GROW, (name,), f"{{0}} += {shift}", text)


def _repeats(variable: Variable, others: Sequence[Variable]) -> Iterator[Edit]:
    name, x = variable.name, variable.example
    for other in others:
        if other is variable or other.example.dtype != x.dtype:
            continue
        names = name, other.name
        if x.dim() > 1 and other.example.shape[1:] == x.shape[1:]:
            yield Edit(Kind.REPEAT, names, "{0}[0] = {1}[0]", f"`{name}[0]` equals `{other.name}[0]`")
        if other.example.shape == x.shape:
            yield Edit(Kind.REPEAT, names, "{0}[...] = {1}", f"`{name}` equals `{other.name}`")
            if variable.low < 0:
                yield Edit(Kind.REPEAT, names, "{0}[...] = -{1}", f"`{name}` equals `-{other.name}`")
    for axis, length in enumerate(x.shape[:2]):
        before = ":, " * axis
        if length > 1:
            text = f"`{name}[{before}1]` equals `{name}[{before}0]`"
            yield Edit(Kind.REPEAT, (name,), f"{{0}}[{before}1] = {{0}}[{before}0]", text)
        if length > 2:
            text = f"every `{name}[{before}i]` is the same"
            yield Edit(Kind.FLATTEN, (name,), f"{{0}}[{before}1:] = {{0}}[{before}:1]", text)


def _of_floats(variable: Variable) -> Iterator[Edit]:
    name, low, high = variable.name, variable.low, variable.high
    size = variable.example.nan_to_num(0, 0, 0).abs().max().item()
    reach = max(-low, high)
    for factor in _FACTORS:
        grown = f"{{0}}.mul_({factor})" + f".clamp_({low!r}, {high!r})" * (factor * size > reach)
        text = f"`{name}` is {number(factor)} times as large, reaching {number(min(factor * size, reach))}"
        yield Edit(Kind.GROW, (name,), grown, text)
    for region in ("[0]", "") if variable.example.dim() > 1 else ("",):
        for level in _levels(low, high):
            target = f"{{0}}{region or '[...]'}"
            yield Edit(
                Kind.FLATTEN, (name,), f"{target} = {level!r}", f"`{name}{region}` is all {number(level)}"
            )
            for noise in (1e-2, 1e-4):
                spread = float(f"{noise * abs(level) / (size or 1):.0e}")
                text = f"`{name}{region}` is nearly constant, at about {number(level)}"
                yield Edit(Kind.FLATTEN, (name,), f"{target} = {level!r} + {spread!r} * {target}", text)
    for share in (1e-4, 1e-25):
        text = f"`{name}` is tiny, at most {number(share * size)}"
        yield Edit(Kind.FLATTEN, (name,), f"{{0}}.mul_({share!r})", text)


def _levels(low: float, high: float) -> list[float]:
    """Values in a range that no float holds exactly, so that sums of them round."""
    levels = (0.9, -0.9, 23.1, 0.9 * high, 0.9 * low, (low + high) / 2)
    return list(dict.fromkeys(float(f"{each:.3g}") for each in levels if each and low < each < high))


def weight_edits(weights: Sequence[Variable]) -> Iterator[tuple[Edit, ...]]:
    """The nearest few weights one at a time, and then all of them together."""

    def grown(weight: Variable, factor: int) -> Edit:
        text = f"`{weight.name}` is {factor} times as large"
        return Edit(Kind.GROW, (weight.name,), f"{{0}}.mul_({factor})", text)

    for factor in _WEIGHT_FACTORS:
        yield from ((grown(weight, factor),) for weight in weights[:6])
        yield tuple(grown(weight, factor) for weight in weights if weight.high > factor)
    for weight in weights[:6]:
        shifts = _WEIGHT_SHIFTS if weight.example.dim() < 2 else ()
        for value in (0.0, *(sign * shift for shift in shifts for sign in (1.0, -1.0))):
            for region in ("[0]", "") if weight.example.numel() > 1 else ("",):
                text = f"`{weight.name}{region}` is {number(value)}"
                yield (Edit(Kind.FILL, (weight.name,), f"{{0}}{region or '[...]'} = {value!r}", text, value),)
