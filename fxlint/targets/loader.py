"""Loads a target, from its address to a `Program`."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from fxlint.capture.core.program import Construction, Program
from fxlint.capture.eager.construction import watch_allocations
from fxlint.errors import TargetError
from fxlint.sandbox.environment import environment
from fxlint.targets.address import Address
from fxlint.targets.building import build, from_helper
from fxlint.targets.importing import find_object, import_target, main_target, own_classes, search_path
from fxlint.targets.inference.probe import accepts
from fxlint.targets.inputs import make_program, unpack_exported
from fxlint.targets.isolation import preserved_settings, reseed
from fxlint.targets.request import InputRequest
from fxlint.targets.signatures import Call, Parameters


@contextmanager
def open_target(
    address: Address,
    request: InputRequest,
    init: Mapping[str, Any],
    *,
    weightless: bool = True,
    is_from_file: bool = False,
) -> Iterator[Program]:
    """Import and build a target. Run it inside the block: `forward` may import its siblings too.

    Unless `weightless` is off, large tensors get no memory. `is_from_file` says that the name came from
    `names_in`, so that the file's `get_inputs()` may well be meant for another of its classes.
    """
    with environment(weightless=weightless), preserved_settings(address.container), search_path(address):
        if address.is_exported:
            program = _load_exported(address, request, init)
        else:
            program = _load_source(address, request, init, is_from_file)
        reseed()
        yield program


def names_in(address: Address) -> list[str]:
    """Import a file or module, and name the module classes that it defines itself, in order."""
    with environment(), preserved_settings(address.container), search_path(address):
        return own_classes(import_target(address), address)


@contextmanager
def watch_parts(program: Program) -> Iterator[set[str]]:
    """Collect the names of the classes from the model's own file that run as its parts in the block."""
    model, names = getattr(program.function, "__self__", program.function), set[str]()

    def note(part: torch.nn.Module, _: object) -> None:
        names.update(cls.__name__ for cls in type(part).__mro__ if _runs_as(part, cls))

    with ExitStack() as hooks:
        for part in model.modules() if isinstance(model, torch.nn.Module) else ():
            if type(part).__module__ == type(model).__module__ and part is not model:
                hooks.enter_context(part.register_forward_pre_hook(note))
        yield names


def _runs_as(part: torch.nn.Module, cls: type) -> bool:
    return cls.__module__ == type(part).__module__ and getattr(cls, "forward", None) is type(part).forward


def _load_source(
    address: Address, request: InputRequest, init: Mapping[str, Any], is_from_file: bool
) -> Program:
    # The import is watched too, as it is what builds a target that names an instance.
    with watch_allocations() as allocations:
        module = import_target(address)
        is_secondary = is_from_file and address.name != main_target(module)
        found = find_object(module, address)
        function, example, assumed, call = build(
            found, address.name, module, init, request, is_secondary=is_secondary
        )
    unwritten = allocations.unwritten(function)
    made = Construction(module, address.name, found)
    if call is not None:
        made = replace(made, args=call.args, kwargs=call.kwargs, returns_inputs=example is not None)
    source = f"`{address.name}`"
    if example is None:
        source, example = "get_inputs()", _from_get_inputs(function, module, request, is_secondary)
    # With other flags in play, advice adds to the user's command instead of spelling out a new one.
    target = "" if init or request.specs else shlex.quote(str(address))
    program = make_program(function, example, request, source=source, target=target)
    return replace(program, unwritten=unwritten, assumed=assumed, construction=made)


def _from_get_inputs(
    function: Callable[..., Any], module: ModuleType, request: InputRequest, is_secondary: bool
) -> Call:
    parameters, described = Parameters(function), {spec.name for spec in request.specs}
    if parameters.named and described >= parameters.named.keys() and not parameters.takes_more_args:
        return Call()  # Nothing is left for get_inputs() to give, and it may be slow or broken.
    needed = not (is_secondary or (described and described >= set(parameters.required)))
    example = from_helper(module, "get_inputs", parameters, needed=needed)
    if (
        is_secondary
        and (example.args or example.kwargs)
        and not accepts(function, example, eval=request.eval)
    ):
        return Call()
    return example


def _load_exported(address: Address, request: InputRequest, init: Mapping[str, Any]) -> Program:
    assert address.file is not None
    if init:
        raise TargetError(f"`{address}` is already built, so --init does not apply to it")
    try:
        module, example = unpack_exported(torch.export.load(address.file))
    except Exception as error:
        # Torch logs the cause, and raises an error that only refers to that log.
        raise TargetError(
            f"cannot load `{address}`: it is not a program saved by torch.export.save, or it needs "
            "a custom op or another version of torch\nhelp: FXLINT_DEBUG=1 shows what torch reports"
        ) from error
    return make_program(module, example, request, source=f"`{address}`")
