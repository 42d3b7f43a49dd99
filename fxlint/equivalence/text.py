"""The text format of a comparison."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator

from rich.text import Text

from fxlint.equivalence.data import Accuracy, ComparisonData, Difference, short
from fxlint.report.snippet import FRAME, Label, Snippet, hanging
from fxlint.report.source import place, printable
from fxlint.report.text import render_unchecked
from fxlint.spelling import counted, quoted


def render_comparison(result: ComparisonData) -> Text:
    blocks = [list(_verdict(result))]
    blocks += [list(_difference(each, "warning", "bold yellow")) for each in result.warnings]
    blocks += [list(_accuracy(each)) for each in result.accuracy]
    blocks.append([render_unchecked(result.unchecked)] if result.unchecked else [])
    blocks.append(list(_notes(result)))
    blocks.append(list(_tolerances(result)))
    return Text("\n\n").join(Text("\n").join(lines) for lines in blocks if lines)


def _verdict(result: ComparisonData) -> Iterator[Text]:
    for each in result.differences:
        yield from _difference(each, "different", "bold red")
    if result.differences:
        size = max(each.size or math.inf for each in result.differences)
        is_hidden = size < max(each.error for each in result.accuracy) < math.inf
        if is_hidden and result.differences[0].kind == "values" and not result.seeds:
            yield from _detail("rounding is larger than this, so a test of the real outputs would miss it")
        if result.seeds:
            yield from _detail("on the example and on inputs like it, they differ only by rounding")
        return
    names = " and ".join(f"`{each.name}`" for each in result.accuracy)
    apart = f"differ by {short(result.gap)}, which is rounding" if result.gap else "are the same function"
    yield from hanging(
        Text.assemble(("equivalent", "bold green"), (": ", "bold")), f"{names} {apart}", "bold"
    )
    if result.reference_gap is not None and result.threshold is not None:
        gap, threshold = short(result.reference_gap), short(result.threshold)
        yield from _detail(f"in float64 their relative difference is {gap}, and the threshold is {threshold}")
    others = ((result.gradients, "gradient"), (result.edge_inputs, "edge input"))
    if parts := [counted(*each) for each in others if each[0]]:
        yield from _detail(f"also compared: {' and '.join(parts)}")


def _difference(difference: Difference, title: str, style: str) -> Iterator[Text]:
    head = Text.assemble((title, style), (": ", "bold"))
    yield from hanging(head, f"{difference.when}, {difference.message}", "bold")
    for detail in difference.details:
        yield from _detail(detail)


def _detail(message: str) -> list[Text]:
    return hanging(Text.assemble(("   = ", FRAME)), message)


def _accuracy(accuracy: Accuracy) -> Iterator[Text]:
    if accuracy.dtype is None:
        return
    error = f"is {short(accuracy.error)} from its float64 reference"
    if math.isinf(accuracy.error):
        error = "has a NaN, an infinity or a shape that its float64 reference does not"
    if accuracy.gradient_error is not None:
        error += f", and its gradients are {short(accuracy.gradient_error)} from theirs"
    yield Text.assemble((printable(f"`{accuracy.name}`"), "bold"), f" in {accuracy.dtype} {error}")
    if accuracy.line_error is None:
        return
    alone = f"{short(accuracy.line_error)} by itself" if math.isfinite(accuracy.line_error) else "all of it"
    message = f"adds the most: {alone}, in {quoted((op.strip('_') for op in accuracy.ops), 4)}"
    if accuracy.location is None:
        yield from _detail(f"torch's own code {message}")
        return
    snippet = Snippet([Label(accuracy.location, message, "-", FRAME)])
    yield snippet.pointer(place(accuracy.location))
    yield from snippet.body(accuracy.location.file)
    if not snippet.shows(accuracy.location):
        yield from _detail(f"this line {message}")


def _notes(result: ComparisonData) -> Iterator[Text]:
    for note in result.notes:
        yield from hanging(Text.assemble(("note", "bold cyan"), ": "), note)
    if result.inferred:
        flags = " ".join(f"--input {shlex.quote(spec)}" for spec in result.inferred)
        yield from hanging(Text.assemble(("inferred: ", "dim")), flags)


def _tolerances(result: ComparisonData) -> Iterator[Text]:
    if result.assert_close is None:
        return
    inputs = f"{result.seeds} inputs like the example" if result.seeds > 1 else "the example"
    margin = f", with a margin of {result.margin:.2g}x or more" if result.margin else ""
    yield Text(f"This holds on {inputs}{margin}:")
    yield Text.assemble("    ", (result.assert_close, "bold"))
