"""Joins a callable, its example inputs, the user's specs and the inferred ones into a `Program`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch

from fxlint.capture.core.program import Declaration, Program
from fxlint.domain.sizes import size_symbol
from fxlint.errors import TargetError, UsageError
from fxlint.sandbox.structure import entry_of
from fxlint.targets.asking import ask_for_inputs
from fxlint.targets.example_sizes import choose_sizes, size_advice
from fxlint.targets.example_values import device_of, example_value
from fxlint.targets.inference.search import Inference, infer
from fxlint.targets.inference.subject import optional_tensors
from fxlint.targets.nesting import value_at, with_values
from fxlint.targets.paths import containers_of, root_of
from fxlint.targets.request import InputRequest
from fxlint.targets.signatures import Call, Parameters, as_call
from fxlint.targets.specs import SizeSpec, Spec, TensorSpec, ValueSpec, sizes_in, spec_text
from fxlint.torch_compat.dispatch import storage_id


def make_program(
    function: Callable[..., Any], example: Call, request: InputRequest, *, source: str, target: str = ""
) -> Program:
    """A spec wins over the `example` argument of the same name, and what neither gives is inferred.

    `source` says where the example came from, and `target` is for a command that asks for missing inputs.
    """
    if getattr(entry_of(function), "__func__", None) is torch.nn.Module.forward:
        raise TargetError(f"`{type(function).__name__}` has no forward method")
    parameters = Parameters(function)
    parameters.check(example, source)
    for spec in request.specs:
        if root_of(spec.name) != parameters.rest or spec.name == parameters.rest:
            parameters.check_name(root_of(spec.name))

    program = _described(function, parameters, example, request)
    known = Call(program.args, program.kwargs)
    partial = {
        outer
        for spec in request.specs
        for outer in containers_of(spec.name)
        if value_at(parameters, example, outer) is None
    }
    if not (partial or _lacks_inputs(parameters, known)):
        return program

    def named_specs(found: Inference) -> tuple[Spec, ...]:
        return tuple(_with_size_names(spec, program.example_sizes) for spec in found.specs)

    def completed(specs: tuple[Spec, ...]) -> Program:
        # This is the way that the same specs take as flags, so those repeat the check exactly.
        whole = _described(function, parameters, example, replace(request, specs=(*request.specs, *specs)))
        return replace(
            whole, inferred=tuple(map(spec_text, specs)), is_made_up=whole.is_made_up or bool(specs)
        )

    def with_optional_inputs() -> Program | None:
        given = {*parameters.by_name(known), *(root_of(spec.name) for spec in specs)}
        for names in optional_tensors(parameters, given):
            if (more := infer(function, known, partial, eval=request.eval, optional=names)).succeeded:
                return completed(named_specs(more))
        return None

    found = infer(function, known, partial, eval=request.eval)
    specs = named_specs(found)
    if not found.succeeded:
        if not specs and not parameters.missing(known):
            return program  # The check will report what the model raises.
        origin = source if parameters.by_name(example) else None
        raise ask_for_inputs(parameters, known, replace(found, specs=specs), origin, request, target)
    return replace(completed(specs), with_optional_inputs=with_optional_inputs)


def unpack_exported(exported: torch.export.ExportedProgram) -> tuple[torch.nn.Module, Call]:
    """An exported program as a module, with the inputs that it was exported on."""
    args, kwargs = exported.example_inputs or ((), {})
    return exported.module(), Call(tuple(args), dict(kwargs))


def _lacks_inputs(parameters: Parameters, known: Call) -> bool:
    if parameters.missing(known):
        return True
    # Some models make every parameter optional, and need the first all the same.
    first = next(iter(parameters.positional), None)
    if first is None:
        return parameters.takes_more_args and not (known.args or known.kwargs)
    return first not in parameters.by_name(known) and parameters.named[first].default is None


def _described(
    function: Callable[..., Any], parameters: Parameters, example: Call, request: InputRequest
) -> Program:
    names = [spec.name for spec in request.specs]
    given = parameters.by_name(example) | {
        name: value for name in names if (value := value_at(parameters, example, name)) is not None
    }
    sizes, device = choose_sizes(request, given), device_of(function)
    values = {spec.name: _value(spec, sizes, given.get(spec.name), device, request) for spec in request.specs}
    call = with_values(parameters, example, values)
    program = Program(function, call.args, call.kwargs, example_sizes=sizes)

    paths = {id(tensor): path for path, tensor in program.inputs.items()}
    declared = {}
    for spec in request.specs:
        if isinstance(spec, TensorSpec):
            path = paths.get(id(values[spec.name]), spec.name) if containers_of(spec.name) else spec.name
            declared[path] = Declaration(spec.shape, spec.low, spec.high)
        elif isinstance(spec, SizeSpec):
            declared[spec.name] = Declaration(None, spec.size, spec.size)
    is_made_up = any(
        isinstance(spec, TensorSpec) and not _is_given(values[spec.name], given.get(spec.name))
        for spec in request.specs
    )
    return replace(program, declared=declared, is_made_up=is_made_up)


def _is_given(tensor: torch.Tensor, given: Any) -> bool:
    return isinstance(given, torch.Tensor) and storage_id(tensor) == storage_id(given)


def _value(
    spec: Spec, sizes: dict[str, int], given: Any, device: torch.device | None, request: InputRequest
) -> Any:
    try:
        return example_value(spec, sizes, given, device)
    except UsageError as error:
        used = {name: sizes[name] for name in sizes_in(spec)}
        advice = f"\n{size_advice(used, request)}" if used else ""
        raise TargetError(f"cannot make the input `{spec.name}`: {error}{advice}") from None


def _with_size_names(spec: Spec, sizes: Mapping[str, int]) -> Spec:
    """An inferred axis that is as long as one of the user's named sizes follows that size."""
    names: dict[Any, sympy.Expr] = {length: size_symbol(name) for name, length in sizes.items() if length > 4}
    if isinstance(spec, ValueSpec) and type(spec.value) is int and spec.value in names:
        return SizeSpec(spec.name, names[spec.value])
    if not isinstance(spec, TensorSpec):
        return spec
    high: float | sympy.Expr | None = spec.high
    if spec.dtype == "int64" and isinstance(high, int):
        high = names[high + 1] - 1 if spec.low == 0 and high + 1 in names else names.get(high, high)
    return replace(spec, shape=tuple(names.get(axis, axis) for axis in spec.shape), high=high)


def example_call(args: Any, kwargs: Any, usage: str) -> Call:
    """The `args` and `kwargs` of the Python API. `usage` shows a right call."""
    call = Call() if args is None else as_call(args)
    if call is None:
        raise UsageError(f"`args` must be a tuple, a list, a dict or a tensor, not {type(args).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(
            f"`kwargs` must be a dict, not {type(kwargs).__name__}; "
            f"positional arguments go in one tuple, as in {usage}"
        )
    return Call(call.args, {**call.kwargs, **(kwargs or {})})


def unpack_model(model: Any, expected: str) -> tuple[Callable[..., Any], Call]:
    """What to call for a model given to the Python API, and its own example. `expected` starts the error."""
    if isinstance(model, torch.export.ExportedProgram):
        return unpack_exported(model)
    if isinstance(model, type):
        raise UsageError(f"`{model.__name__}` is a class; pass an instance of it")
    if not callable(model):
        raise UsageError(f"{expected} {type(model).__name__}")
    return model, Call()
