"""`torch.compile(model, backend="fxlint")`: Inductor, with a warning for each numerical hazard.

A graph on its own says too little: its divisor may come from the graph before it, and its inf may be
masked in the one after. So the graphs of a run are analysed together, when the run ends.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import fx

from fxlint.analysis.paths import explore_example
from fxlint.capture.dynamo.graphs import CompiledGraph
from fxlint.capture.dynamo.journal import Journal
from fxlint.capture.dynamo.rerun import record_run
from fxlint.capture.dynamo.runs import entry_point, journalled, note_uncompiled
from fxlint.config import Options, make_options
from fxlint.errors import UsageError
from fxlint.finding import Finding, HazardWarning, Location, Unchecked
from fxlint.linter import report_on
from fxlint.ops.table import has_model
from fxlint.report.source import position
from fxlint.report.text import format_finding
from fxlint.rules import all_rules
from fxlint.spelling import suggest
from fxlint.torch_compat import dynamo

_OWN_OPTIONS = ("select", "ignore", "strict", "scale", "assume_no_overflow")
_MAX_GAPS_NAMED = 3

_log = logging.getLogger("fxlint")
_said: set[Hashable] = set()
"""What this process has been told already."""


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend. `mode`, and the `options` that are not fxlint's, go to Inductor."""
    linter, for_inductor = _split(options)
    inductor = dynamo.inductor(mode, for_inductor)
    try:
        graph = CompiledGraph(module, example_inputs)
    except Exception as error:
        _warn_of_failure(error)
        compiled: Callable[..., Any] = inductor(module, example_inputs)
        return compiled
    try:
        compiled = inductor(module, example_inputs)
    except Exception:
        note_uncompiled(graph, example_inputs)
        raise
    return entry_point(graph, compiled, linter.lint)


@dataclass(frozen=True)
class _Linter:
    options: Options

    def lint(self, journal: Journal, raised: BaseException | None) -> None:
        if raised is not None and not isinstance(raised, Exception):
            return  # The user is stopping the program.
        try:
            report = report_on(explore_example(record_run(journal, has_model), self.options), self.options)
        except Exception as error:
            _warn_of_failure(error)
            return
        _log_gaps(report.unchecked)
        _warn_of(report.shown)


def _split(given: Mapping[str, Any] | None) -> tuple[_Linter, dict[str, Any]]:
    """A linter with fxlint's own options, and the options that are Inductor's."""
    own, others = {}, {}
    inductors = dynamo.inductor_option_names() if given else []
    for name, value in (given or {}).items():
        if name in _OWN_OPTIONS:
            own[name] = value
        elif name.replace("-", "_") in inductors:
            others[name] = value
        elif any(name == option.name for option in fields(Options)):
            raise UsageError(
                f"`{name}` is an option of `fxlint.check`; the backend checks the model as it runs"
            )
        else:
            hint = suggest(name, _OWN_OPTIONS) or suggest(name, inductors)
            raise UsageError(f"`{name}` is an option of neither fxlint nor Inductor{hint}")
    return _Linter(make_options(own, all_rules())), others


def _warn_of(findings: Iterable[Finding]) -> None:
    raised: list[HazardWarning] = []
    for finding in findings:
        if _is_news((finding.rule, finding.severity == "note", finding.file, finding.line)):
            try:
                text = format_finding(finding)
                warnings.warn_explicit(text, HazardWarning, finding.file or "<unknown>", finding.line or 0)
            except HazardWarning as warning:  # As under `-W error`. The first must not hide the others.
                raised.append(warning)
    if raised:
        raise HazardWarning("\n\n".join(map(str, raised)))


def _log_gaps(gaps: Iterable[Unchecked]) -> None:
    """Logged, so that `-W error` fails on hazards alone."""
    texts = [
        gap.detail + (f" ({position(Location(gap.file, gap.line))})" if gap.file and gap.line else "")
        for gap in gaps
        if _is_news(gap)
    ]
    if len(texts) > _MAX_GAPS_NAMED:
        texts[_MAX_GAPS_NAMED:] = [f"and {len(texts) - _MAX_GAPS_NAMED} more, which `fxlint check` lists"]
    if texts:
        _log.warning("fxlint left unchecked: %s", "; ".join(texts))


def _warn_of_failure(error: Exception) -> None:
    _log.debug("the analysis failed", exc_info=error)
    message = (
        f"fxlint could not check this compiled code, which runs as usual: {type(error).__name__}: {error}"
    )
    if _is_news(message):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _is_news(key: Hashable) -> bool:
    is_new = key not in _said
    _said.add(key)
    return is_new


def _linted(
    compiled: Callable[..., Any], original: Callable[..., Any], keywords: Mapping[str, Any]
) -> Callable[..., Any]:
    linter, _ = _split(keywords.get("options"))
    return journalled(compiled, original, linter.lint)


# Torch imports this module inside the first `torch.compile` that names it, in time for that call too.
dynamo.wrap_compiled_functions(compile_graph, _linted)
