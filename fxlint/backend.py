"""`torch.compile(model, backend="fxlint")`: Inductor, with a warning for each numerical hazard.

A graph on its own says too little: its divisor may come from the graph before it, and its inf may be
masked in the one after. So the graphs of a run are analysed together, when the run ends.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx, nn

from fxlint.analysis.engine.paths import explore_example
from fxlint.capture.dynamo.graphs import CompiledGraph
from fxlint.capture.dynamo.journal import Journal
from fxlint.capture.dynamo.rerun import record_run
from fxlint.capture.dynamo.runs import entry_point, journalled, note_uncompiled
from fxlint.config import OPTION_NAMES, Options
from fxlint.errors import UsageError
from fxlint.linter import report_on
from fxlint.live_report import LIVE_OPTIONS
from fxlint.ops.table import has_model
from fxlint.releases import log_notice
from fxlint.rules import all_rules
from fxlint.runtime import notices
from fxlint.runtime.declared import DeclaredInputs
from fxlint.runtime.graphs import compiled_with_checks
from fxlint.runtime.modules import guarded_twin
from fxlint.runtime.monitor import Monitor, running
from fxlint.runtime.settings import GUARD_OPTIONS, GuardOptions, make_guard_options
from fxlint.settings import live_options
from fxlint.spelling import suggest
from fxlint.torch_compat import dynamo

Function = Callable[..., Any]
_Model = TypeVar("_Model", bound=Function)

_SWITCHES = {"guard": False, "inductor": True}
_COMPILE_ARGUMENTS = ("fullgraph", "dynamic", "mode")


def guard(model: _Model, **options: Any) -> _Model:
    """Compile a module or function with checks at the operations that the analysis flags.

    A fault raises `NumericalError`, which names the first line that went wrong, before the optimizer can
    apply a bad gradient. A guarded module shares its state with `model`, and has the same `state_dict` keys.

    Args:
        model: A module or a function of tensors.
        **options:
            `checks`: `"flagged"`, or `"unproven"` for every operation that is not proven safe.
            `on_fault`: `"raise"`, `"warn"`, or a function that takes the `NumericalError`.
            `save_to`: a directory for the failing batch.
            `every`: read the checks only every so many steps.
            `inductor`: False runs the checked graphs op by op, and needs no C++ compiler.
            Also the backend's and Inductor's options, and `fullgraph`, `dynamic` and `mode`.

    Raises:
        FxlintError: If an option is malformed.
    """
    if isinstance(model, type) or not callable(model):
        kind = "a class" if isinstance(model, type) else type(model).__name__
        raise UsageError(f"the model to guard must be a module or a function, not {kind}")
    own = {name: value for name, value in options.items() if name not in _COMPILE_ARGUMENTS}
    if (mode := options.get("mode")) is not None:  # Torch takes a mode or options, never both.
        own = dynamo.options_of_mode(mode, options.get("dynamic")) | own
    own["guard"] = True
    _split(own)
    fullgraph, dynamic = options.get("fullgraph", False), options.get("dynamic")
    compiled: Any = torch.compile(
        model, backend=compile_graph, options=own, fullgraph=fullgraph, dynamic=dynamic
    )
    if isinstance(model, nn.Module):
        return guarded_twin(model, compiled, lambda copy: guard(copy, **options))
    hidden: _Model = dynamo.kept_apart(compiled)
    return hidden


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Function:
    """The backend. `mode`, and the `options` that are not fxlint's, go to Inductor."""
    settings = _split(options)
    compiler = dynamo.inductor(mode, settings.of_inductor) if settings.uses_inductor else dynamo.uncompiled()
    try:
        graph = CompiledGraph(module, example_inputs)
    except Exception as error:
        notices.warn_of_failure(error)
        compiled: Function = compiler(module, example_inputs)
        return compiled
    # Called from another backend, this sees no call start or end, and so each graph is a step of its own.
    monitor = now.monitor if (now := running()) and settings.guard else settings.monitor(None)
    try:
        if monitor is None:
            compiled = compiler(module, example_inputs)
        else:
            compiled = compiled_with_checks(module, graph, example_inputs, monitor.knowledge, compiler)
    except Exception:
        note_uncompiled(graph, example_inputs)
        raise
    entry = entry_point(graph, compiled, _Linter(settings.options, DeclaredInputs(None), monitor).lint)
    return entry if monitor is None or now else monitor.around(entry)


@dataclass(frozen=True)
class _Settings:
    options: Options
    guard: GuardOptions | None
    uses_inductor: bool
    of_inductor: Mapping[str, Any]

    def monitor(self, function: Function | None) -> Monitor | None:
        return None if self.guard is None else Monitor(function, self.options, self.guard)


@dataclass(frozen=True)
class _Linter:
    options: Options
    declared: DeclaredInputs
    monitor: Monitor | None

    def lint(self, journal: Journal, raised: BaseException | None) -> None:
        if raised is not None and not isinstance(raised, Exception):
            return  # The user is stopping the program.
        try:
            program = self.declared.program(journal.args, journal.kwargs)
            found = explore_example(record_run(journal, has_model, program), self.options)
            report = report_on(found, self.options)
            unguarded = list(self.monitor.knowledge.learn(found.paths[0], journal)) if self.monitor else []
        except Exception as error:
            notices.warn_of_failure(error)
            return
        notices.log_gaps("unchecked", report.unchecked)
        notices.log_gaps("unguarded", unguarded)
        notices.warn_of(report.shown)


def _split(given: Mapping[str, Any] | None, model: Function | None = None) -> _Settings:
    """Sort options into the linter's, the guard's and Inductor's."""
    log_notice()  # Every way into the backend comes by here.
    given = given or {}
    known = (*LIVE_OPTIONS, *GUARD_OPTIONS, *_SWITCHES)
    others = {name: value for name, value in given.items() if name not in known}
    inductors = dynamo.inductor_option_names() if others else []
    for name in others:
        if name in OPTION_NAMES:
            raise UsageError(
                f"`{name}` is an option of `fxlint.check`; the backend checks the model as it runs"
            )
        if name.replace("-", "_") not in inductors:
            hint = suggest(name, (*known, *_COMPILE_ARGUMENTS)) or suggest(name, inductors)
            raise UsageError(f"`{name}` is an option of neither fxlint nor Inductor{hint}")
    switches = {name: given.get(name, default) for name, default in _SWITCHES.items()}
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise UsageError(f"`{name}` must be True or False, not {value!r}")
    of_guard = {name: given[name] for name in GUARD_OPTIONS if name in given}
    if of_guard and "guard" not in given:
        raise UsageError(f'`{next(iter(of_guard))}` is an option of the guard; add "guard": True')
    return _Settings(
        live_options({name: given[name] for name in LIVE_OPTIONS if name in given}, all_rules(), model),
        make_guard_options(of_guard) if switches["guard"] else None,
        switches["inductor"],
        others,
    )


def _linted(compiled: Function, original: Function, keywords: Mapping[str, Any]) -> Function:
    settings = _split(keywords.get("options"), original)
    monitor = settings.monitor(original)
    linted = journalled(compiled, original, _Linter(settings.options, DeclaredInputs(original), monitor).lint)
    return linted if monitor is None else monitor.around(linted)


# Torch imports this module inside the first `torch.compile` that names it, in time for that call too.
dynamo.wrap_compiled_functions(compile_graph, _linted)
