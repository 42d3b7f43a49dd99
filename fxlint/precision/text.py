"""A plan in the terminal: the layers, where overflows start, and the plan as plain torch."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from rich.text import Text

from fxlint.precision.plan import Layer, PlanData
from fxlint.report.source import position, printable
from fxlint.report.text import render_assumptions
from fxlint.spelling import counted, number

_STYLES = {"proven": "green", "fits": "", "overflows": "bold red"}
_NOTABLE_UNDERFLOW = 0.01
_LARGE_ERROR = 0.05


def render_plan(plan: PlanData) -> Text:
    lines = [*_table(plan), Text(), *_verdicts(plan), Text(), *_advice(plan)]
    return Text("\n").join([*lines, Text(), *render_assumptions(plan.assumptions)])


def _table(plan: PlanData) -> Iterator[Text]:
    rows = [("layer", "op", "bound", "peak", "margin")]
    rows += [
        (
            _name(each),
            each.op.strip("_")[:18],
            _figure(each.bound),
            _figure(each.peak),
            f"{_figure(each.margin)}×" * math.isfinite(each.margin),
        )
        for each in plan.layers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [
        "  ".join(
            cell.ljust(n) if i < 2 else cell.rjust(n)
            for i, (cell, n) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    yield Text(f"{cells[0]}  verdict", "bold")
    for line, layer in zip(cells[1:], plan.layers, strict=True):
        remarks = ["kept in float32"] * (layer.module in plan.keep)
        remarks += [f"{layer.underflow:.0%} underflows to 0"] * (layer.underflow >= _NOTABLE_UNDERFLOW)
        yield Text.assemble(
            f"{line}  ", (layer.verdict, _STYLES[layer.verdict]), *(f", {each}" for each in remarks)
        )


def _verdicts(plan: PlanData) -> Iterator[Text]:
    for layer in (each for each in plan.layers if each.is_start):
        where = f" ({position(layer.location)})" if layer.location else ""
        yield Text.assemble(
            ("an overflow starts", "bold red"),
            f" in `{_name(layer)}`: its {layer.op} reaches {_figure(layer.peak)}{where}",
        )
    counts = Counter(each.verdict for each in plan.layers)
    batches = "this batch" if plan.batches == 1 else f"these {plan.batches:,} batches"
    yield Text(f"{printable(plan.target)} in {plan.dtype}:", "bold")
    yield Text(f"{counts['proven']:>6,} proven: no input can overflow them")
    yield Text(f"{counts['fits']:>6,} fit, on {batches} only: another input may overflow them")
    yield Text(f"{counts['overflows']:>6,} overflow", "bold red" if counts["overflows"] else "")


def _advice(plan: PlanData) -> Iterator[Text]:
    kept = f"keep {counted(len(plan.keep), 'module')} in float32" if plan.keep else "keep nothing in float32"
    share = f", with {plan.kept_share:.1%} of the weights" * bool(plan.keep and not plan.casts.is_for_storage)
    yield Text.assemble(("plan: ", "bold"), kept, share)
    saved = f"the weights take {_megabytes(plan.bytes_after)} in place of {_megabytes(plan.bytes_before)}"
    if math.isnan(plan.error):
        yield Text(f"  it runs, but gives no float result to compare; {saved}")
    else:
        error = f"at most {plan.error:.2g} ({plan.relative_error:.2%} overall)"
        differs = f"its results differ from float32's by {error}"
        yield Text(f"  {differs}; {saved}")
    if plan.relative_error > _LARGE_ERROR:
        yield Text(
            f"  no overflow explains that: {plan.dtype} is too coarse for this model",
            "bold yellow",
        )
    yield Text()
    yield from (Text(f"    {each}".rstrip()) for each in source_of(plan).splitlines())


def source_of(plan: PlanData) -> str:
    """Plain torch that does to `model` what `plan.apply` does."""
    casts, dtype = plan.casts, f"torch.{plan.dtype}"
    if casts.is_for_storage:
        return _assigned("narrow", sorted(casts.narrow)) + _FOR_STORAGE.format(dtype=dtype)
    if not plan.keep and casts.inputs.keys() <= {""}:
        return f"model = model.to({dtype})" + "  # and cast its float inputs" * bool(casts.inputs)
    text = _assigned("keep", plan.keep) + _CONVERSION.format(dtype=dtype)
    for hook, table in ((_ON_INPUTS, casts.inputs), (_ON_OUTPUTS, casts.outputs)):
        for each in dict.fromkeys(table.values()):
            paths = _with(table, each)
            text += ("" if paths == plan.keep else _assigned("paths", paths)) + hook.format(
                paths="keep" if paths == plan.keep else "paths", dtype=each
            )
    return text


_CONVERSION = """\
for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
    if tensor.is_floating_point() and name.rpartition(".")[0] not in keep:
        tensor.data = tensor.data.to({dtype})

def cast(values, dtype):
    one = lambda x: x.to(dtype) if x.is_floating_point() else x
    return torch.utils._pytree.tree_map_only(torch.Tensor, one, values)

"""
_ON_INPUTS = """\
for module in map(model.get_submodule, {paths}):
    module.register_forward_pre_hook(lambda _, *given: cast(given, {dtype}), with_kwargs=True)
"""
_ON_OUTPUTS = """\
for module in map(model.get_submodule, {paths}):
    module.register_forward_hook(lambda _, args, result: cast(result, {dtype}))
"""
_FOR_STORAGE = """\
def store(module, dtype):
    module.weight.data = module.weight.data.to(dtype)

for module in map(model.get_submodule, narrow):
    store(module, {dtype})
    module.register_forward_pre_hook(lambda module, _: store(module, torch.float32))
    module.register_forward_pre_hook(lambda _, args: args[0].to({dtype}).float())
    module.register_forward_hook(lambda module, *_: store(module, {dtype}))
"""


def _with(table: Mapping[str, torch.dtype], dtype: torch.dtype) -> list[str]:
    return [path for path, each in table.items() if each is dtype]


def _assigned(name: str, paths: list[str]) -> str:
    return (
        textwrap.fill(
            f"{name} = {paths}", 100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
        + "\n"
    )


def _name(layer: Layer) -> str:
    return printable(layer.module or f"({layer.kind})")


def _figure(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    return number(round(value)) if 100 <= value < 1e9 else f"{value:.3g}"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB" if size >= 1e7 else f"{size / 1e3:,.1f} kB"
