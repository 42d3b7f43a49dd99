"""What the reader of a verdict should know besides."""

from __future__ import annotations

from collections.abc import Iterator

from fxlint.equivalence.outputs import paired
from fxlint.equivalence.verdict import Verdict
from fxlint.finding import Unchecked
from fxlint.spelling import quoted

_TOO_COARSE = 0.05


def allowances(verdict: Verdict) -> Iterator[str]:
    """Why the threshold is above its usual value, if it is."""
    if not verdict.needed_allowance:
        return
    first, second = (run.trace for run in verdict.runs)
    dtypes = [(first.tables | second.tables)[each] for each in first.tables.keys() ^ second.tables.keys()]
    kinds = " and ".join(sorted({str(each).removeprefix("torch.") for each in dtypes}))
    cause = "ill-conditioning"
    if first.unlifted or second.unlifted:
        cause = "the parts that could not be lifted"
    elif dtypes:
        cause = f"constants that were computed beforehand in {kinds}"
    yield f"the threshold is raised to allow for {cause}"
    if verdict.threshold > _TOO_COARSE:
        yield "rounding decides most of an output, so a bug in it would not show"


def remarks(verdict: Verdict, names: tuple[str, str]) -> Iterator[str]:
    first, second = verdict.runs
    if first.trace.draws and not verdict.draws_differ:
        yield "both drew the same random numbers; a test must set the same seed before each call"
    for name, run, other in ((names[0], first, second), (names[1], second, first)):
        if own := [path for path in run.written if path not in other.written]:
            yield f"only `{name}` writes to {quoted(own)}"
    pairs = paired(first.outputs, second.outputs) or ()
    if any(one != other for one, other in pairs):
        yield "the outputs come in different containers, and were paired in order"
    if other_dtypes := [
        (a, b) for one, other in pairs if (a := first.dtypes[one]) != (b := second.dtypes[other])
    ]:
        dtypes = [str(each).removeprefix("torch.") for each in other_dtypes[0]]
        yield f"`{names[0]}` returns {dtypes[0]} where `{names[1]}` returns {dtypes[1]}"


def gaps_in(verdict: Verdict, names: tuple[str, str]) -> Iterator[Unchecked]:
    for name, run in zip(names, verdict.runs, strict=True):
        yield from run.trace.unlifted
        if error := run.backward_error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            yield Unchecked("op", f"the gradients, as the backward pass of `{name}` raised {cause}")
