"""Joins a callable, its example inputs and the user's specs into a `Program`."""

from __future__ import annotations

import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import torch

from fxlint.capture.program import Declaration, Program
from fxlint.errors import TargetError, UsageError
from fxlint.spelling import quoted
from fxlint.targets.example_sizes import choose_sizes, size_advice
from fxlint.targets.example_values import example_value
from fxlint.targets.failure import NeedsArguments
from fxlint.targets.request import Dialect, InputRequest
from fxlint.targets.signatures import Call, Parameters
from fxlint.targets.specs import SizeSpec, Spec, TensorSpec, sizes_in

_TENSOR_PLACEHOLDER = "DTYPE[B,...]"
_SCALAR_PLACEHOLDERS = {"int": "1", "float": "1.0", "bool": "True", "str": "TEXT"}


def make_program(
    function: Callable[..., Any], example: Call, request: InputRequest, *, source: str, target: str = ""
) -> Program:
    """A spec wins over the `example` argument of the same name.

    `source` says where the example came from, and `target` is for a command that asks for missing inputs.
    """
    if getattr(getattr(function, "forward", None), "__func__", None) is torch.nn.Module.forward:
        raise TargetError(f"`{type(function).__name__}` has no forward method")
    parameters = Parameters(function)
    parameters.check(example, source)
    for spec in request.specs:
        parameters.check_name(spec.name)

    given = parameters.by_name(example)
    sizes = choose_sizes(request, given)
    values = {spec.name: _value(spec, sizes, given.get(spec.name), request) for spec in request.specs}
    call = parameters.updated(example, values)
    if missing := parameters.missing(call):
        raise NeedsArguments(_ask_for_inputs(parameters, missing, source if given else None, request, target))

    declared = {}
    for spec in request.specs:
        if isinstance(spec, TensorSpec):
            declared[spec.name] = Declaration(spec.shape, spec.low, spec.high)
        elif isinstance(spec, SizeSpec):
            declared[spec.name] = Declaration(None, spec.size, spec.size)
    return Program(function, call.args, call.kwargs, declared, sizes)


def unpack_exported(exported: torch.export.ExportedProgram) -> tuple[torch.nn.Module, Call]:
    """An exported program as a module, with the inputs that it was exported on."""
    args, kwargs = exported.example_inputs or ((), {})
    return exported.module(), Call(tuple(args), dict(kwargs))


def _value(spec: Spec, sizes: dict[str, int], given: Any, request: InputRequest) -> Any:
    try:
        return example_value(spec, sizes, given)
    except UsageError as error:
        used = {name: sizes[name] for name in sizes_in(spec)}
        advice = f"\n{size_advice(used, request)}" if used else ""
        raise TargetError(f"cannot make the input `{spec.name}`: {error}{advice}") from None


def _ask_for_inputs(
    parameters: Parameters, missing: list[str], source: str | None, request: InputRequest, target: str
) -> str:
    problem = f"`{parameters.owner}` needs {quoted(missing)}"
    if source:
        problem += f", which {source} does not give"
    specs = [f"{name}={_placeholder(parameters.named[name])}" for name in missing]
    flags = request.dialect.inputs(*specs)
    if any(spec.endswith(_TENSOR_PLACEHOLDER) for spec in specs):
        flags += "\nnote: DTYPE is such as float32 for features, int64 for ids and labels, or bool for masks"
    if request.dialect is Dialect.PYTHON:
        return f"{problem}\nhelp: pass example inputs in `args`, or describe them: {flags}"
    if not target:
        return f"{problem}\nhelp: fill in the dtypes and shapes, and add {flags}"
    return (
        f"{problem}\nhelp: define get_inputs() in the target's file, or fill in the dtypes and shapes:\n"
        f"      fxlint check {target} {flags}"
    )


def _placeholder(parameter: Parameter) -> str:
    annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
    return _SCALAR_PLACEHOLDERS.get(re.sub(r"['\"]", "", str(annotation)), _TENSOR_PLACEHOLDER)
