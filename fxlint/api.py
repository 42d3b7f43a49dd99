"""`fxlint.check`, for tests and notebooks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from fxlint.capture.core.program import Program
from fxlint.config import Options, make_options, with_sizes
from fxlint.errors import UsageError
from fxlint.guesses import lint_with_guesses
from fxlint.limits import limited
from fxlint.releases import log_notice
from fxlint.report.result import Report
from fxlint.rules import all_rules
from fxlint.sandbox.environment import environment
from fxlint.sandbox.isolation import restoring_generators
from fxlint.sandbox.lock import locked
from fxlint.sandbox.structure import entry_of
from fxlint.settings import Entry, Project, find_project
from fxlint.settings.project import merged_inputs, with_used_dims
from fxlint.targets.assembly import Assembly
from fxlint.targets.importing import main_target
from fxlint.targets.inputs import example_call, make_program, unpack_model
from fxlint.targets.recipes import from_toml
from fxlint.targets.rejections import explaining_rejection
from fxlint.targets.request import Dialect, InitRequest, InputRequest, make_request
from fxlint.targets.signatures import Call, Parameters, name_of
from fxlint.targets.specs import SizeSpec, TensorSpec, parse_specs, sizes_in


def check(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any] | Mapping[str, Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    inputs: str | Iterable[str] = (),
    **options: Any,
) -> Report:
    """Find the numerical hazards in `model(*args, **kwargs)` and in its backward pass.

    The example supplies shapes, dtypes and a path through the code; the result holds for other
    values too. The model and the random state are left as they were.

    Args:
        model: A module, a function of tensors, a `GraphModule` or an `ExportedProgram`. A module
            class is built first, with inferred arguments.
        args: A tuple or list of example arguments, a lone tensor, or a dict of keyword arguments.
            An `ExportedProgram` brings its own.
        kwargs: Example keyword arguments.
        inputs: Specs such as `"row=int32[E] in 0..N-1"`, which name sizes and declare ranges.
            An argument that is missing or does not fit its spec is made up from the spec.
        **options: `dims` (such as `{"N": (1, 100_000)}`), `dtype`, `autocast`, `eval`, `capture`,
            `select`, `ignore`, `strict`, `severity`, `dependencies`, `scale`, `max_paths`,
            `assume_no_overflow`, `confirm` and `confirm_seconds`. They override `[tool.fxlint]` in the
            nearest `pyproject.toml`.

    Raises:
        FxlintError: If an option is malformed, the inputs do not fit, or the model raises on them.
    """
    log_notice()
    project = find_project(all_rules())
    entry = project.entry_of(model)
    settings = make_options(options, all_rules(), entry.options if entry else project.options)
    specs = _spec_texts(inputs)
    example = example_call(args, kwargs, "check(model, (x, y))")
    function: Any = model
    if not inspect.isclass(model):
        function, exported_on = unpack_model(model, "the model must be a module or a function, not")
        example = exported_on if args is None and kwargs is None else example
    report = lint_call(function, example, specs, settings, project, entry, options.get("dims") or ())
    return replace(report, target=name_of(model).removesuffix(".forward"), strict=settings.strict)


def lint_call(
    function: Callable[..., Any],
    example: Call,
    specs: list[str],
    options: Options,
    project: Project,
    entry: Entry | None,
    sizes: Collection[str] = (),
) -> Report:
    """Check a call in this process, with the inputs that the settings describe. `sizes` must each be used."""
    is_class = inspect.isclass(function)
    # The `forward` of a class still takes `self`.
    given = Parameters(entry_of(function) if is_class else function).by_name(
        replace(example, args=(None,) * is_class + example.args)
    )
    own = merged_inputs(_applicable(entry.inputs, entry.options, given), specs) if entry else specs
    every = merged_inputs(_applicable(project.inputs, project.options, given), own)
    options = with_used_dims(options, every, keep=sizes)
    meant = own if entry and entry.name else specs
    request = make_request(every, options, Dialect.PYTHON, [each for each in every if each not in meant])
    # The lock is held between the runs too, when another thread's run could show a changed model.
    with locked(), ExitStack() as scope:
        if inspect.isclass(function):
            scope.enter_context(restoring_generators())
            scope.enter_context(environment(weightless=False))
            program = _built(
                function, example if example.args or example.kwargs else None, request, project, entry
            )
        else:
            request = request.for_parameters(Parameters(function).named)
            program = make_program(function, example, request, source="the example")
        with explaining_rejection(program, request):
            return lint_with_guesses(program, with_sizes(options, program.example_sizes))


def _built(
    cls: type, example: Call | None, request: InputRequest, project: Project, entry: Entry | None
) -> Program:
    own = entry.init if entry and entry.name else {}
    values = {
        name: from_toml(value) for name, value in {**project.init, **(entry.init if entry else {})}.items()
    }
    init = InitRequest(values, frozenset(values.keys() - own.keys()))
    module = inspect.getmodule(cls) or ModuleType(cls.__module__)
    is_secondary = cls.__name__ != main_target(module)
    return Assembly(cls, cls.__name__, module, request, init, example, is_secondary).program()


def _applicable(texts: Sequence[str], options: Options, given: Mapping[str, Any]) -> list[str]:
    """The configured specs, less those that would put something else in place of a given argument."""
    specs = parse_specs(texts, options.dims)
    tensors = [spec for spec in specs if isinstance(spec, TensorSpec) and _describes(spec, given)]
    sizes = {name for spec in tensors for name in sizes_in(spec)}
    return [
        text
        for text, spec in zip(texts, specs, strict=True)
        if spec.name not in given
        or spec in tensors
        or (isinstance(spec, SizeSpec) and sizes.issuperset(sizes_in(spec)))
    ]


def _describes(spec: TensorSpec, given: Mapping[str, Any]) -> bool:
    value = given.get(spec.name)
    if not isinstance(value, torch.Tensor):
        return spec.name not in given
    if value.dtype != getattr(torch, spec.dtype) or value.dim() != len(spec.shape):
        return False
    return all(axis == size for axis, size in zip(spec.shape, value.shape, strict=True) if type(axis) is int)


def _spec_texts(inputs: Any) -> list[str]:
    is_list = isinstance(inputs, Iterable) and not isinstance(inputs, str | Mapping | torch.Tensor)
    texts = limited(inputs, "inputs") if is_list else [inputs]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError('`inputs` takes specs such as "x=float32[B,8]"; example tensors go in `args`')
    return texts
