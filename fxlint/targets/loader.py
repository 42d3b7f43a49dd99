"""Loads a target, from its address to a `Program`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from fxlint.capture.core.program import Program
from fxlint.capture.eager.construction import watch_allocations
from fxlint.errors import TargetError
from fxlint.sandbox.effects import audit_libraries
from fxlint.sandbox.environment import environment
from fxlint.targets.address import Address
from fxlint.targets.assembly import Assembly
from fxlint.targets.importing import find_definition, find_object, import_target, main_target, search_path
from fxlint.targets.inputs import make_program, unpack_exported
from fxlint.targets.isolation import preserved_settings, reseed
from fxlint.targets.request import InitRequest, InputRequest
from fxlint.targets.safe_import import refusing_to_train
from fxlint.targets.signatures import Call, Parameters


@contextmanager
def open_target(
    address: Address,
    request: InputRequest,
    init: InitRequest | None = None,
    *,
    weightless: bool = True,
    is_discovered: bool = False,
    example: Call | None = None,
) -> Iterator[Program]:
    """Import and build a target. Run it inside the block: `forward` may import its siblings too.

    Unless `weightless` is off, large tensors get no memory. `is_discovered` says that the name was found
    in the source, so that the file's `get_inputs()` may well be meant for another of its classes.
    """
    init = init or InitRequest()
    with environment(weightless=weightless), preserved_settings(address.container), search_path(address):
        if address.is_exported:
            program = _load_exported(address, request, init.for_parameters(()))
        else:
            program = _load_source(address, request, init, is_discovered, example)
        reseed()
        yield program


def rebuilt(address: Address, request: InputRequest, init: InitRequest, *, is_discovered: bool) -> Program:
    """Inside the block of `open_target`, the model again from the module that is loaded by then."""
    reseed()
    program = _load_source(address, request, init, is_discovered)
    reseed()
    return program


def _load_source(
    address: Address,
    request: InputRequest,
    init: InitRequest,
    is_discovered: bool,
    example: Call | None = None,
) -> Program:
    # The import is watched too, as it is what builds a target that names an instance.
    with watch_allocations() as allocations, refusing_to_train() if is_discovered else nullcontext():
        module = import_target(address)
    audit_libraries()
    found = find_definition(module, address.name) if is_discovered else find_object(module, address)
    assembly = Assembly(
        found,
        address.name,
        module,
        request,
        init,
        example,
        is_secondary=is_discovered and address.name != main_target(module),
        target=shlex.quote(str(address)),
        at_import=allocations,
    )
    return assembly.program()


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
    return make_program(
        module, example, request.for_parameters(Parameters(module).named), source=f"`{address}`"
    )
