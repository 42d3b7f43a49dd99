"""Loads the two targets of a comparison, which share one set of inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

from fxlint.capture.core.program import Program
from fxlint.errors import TargetError
from fxlint.sandbox.environment import environment
from fxlint.targets.address import Address
from fxlint.targets.building import build, from_helper
from fxlint.targets.importing import find_object, import_target, search_path
from fxlint.targets.inputs import make_program
from fxlint.targets.isolation import preserved_settings
from fxlint.targets.loader import open_target
from fxlint.targets.request import InputRequest
from fxlint.targets.signatures import Call, Parameters


@dataclass(frozen=True)
class _Built:
    function: Callable[..., Any]
    example: Call | None
    source: str
    assumed: tuple[str, ...] = ()


@contextmanager
def open_pair(
    addresses: tuple[Address, Address], request: InputRequest, init: Mapping[str, Any]
) -> Iterator[tuple[Program, Program]]:
    """A file's `get_inputs()` and `get_init_inputs()` serve the other target too, if its file has none."""
    with environment(weightless=False), preserved_settings(addresses[0].container), ExitStack() as scopes:
        # Each is imported by itself, since an old and a new version may both be `model.py`.
        modules: dict[object, ModuleType] = {}
        for address in addresses:
            if not address.is_exported and _source(address) not in modules:
                with search_path(address):
                    modules[_source(address)] = import_target(address)
        found = [
            None if each.is_exported else find_object(modules[_source(each)], each) for each in addresses
        ]
        if init and not any(_takes_init(each, init) for each in found):
            raise TargetError("--init applies to neither target: no constructor or factory takes its names")
        built = []
        for address, each in zip(addresses, found, strict=True):
            if address.is_exported:
                with open_target(address, InputRequest(), weightless=False) as exported:
                    built.append(
                        _Built(exported.function, Call(exported.args, exported.kwargs), f"`{address}`")
                    )
                continue
            own = modules[_source(address)]
            helpers = next(filter(_defining("get_init_inputs"), [own, *modules.values()]), own)
            with search_path(address):
                made = build(each, address.name, helpers, init if _takes_init(each, init) else {}, request)
            built.append(_Built(made.function, made.example, f"`{address.name}`", made.assumed))
        for address in reversed(addresses):
            scopes.enter_context(search_path(address))
        source, example = _example(built, list(modules.values()), request)
        first = make_program(built[0].function, example, request, source=source)
        yield replace(first, assumed=built[0].assumed), Program(built[1].function, assumed=built[1].assumed)


def _source(address: Address) -> object:
    return address.file or address.container


def _defining(name: str) -> Callable[[ModuleType], bool]:
    return lambda module: callable(vars(module).get(name))


def _takes_init(found: Any, init: Mapping[str, Any]) -> bool:
    """A class may be compared with a function of tensors, which `--init` is not meant for."""
    if inspect.isclass(found):
        return True
    if not callable(found) or isinstance(found, torch.nn.Module):
        return False
    parameters, names = Parameters(found), {name.partition(".")[0] for name in init}
    return set(parameters.required) <= names <= parameters.named.keys()


def _example(built: list[_Built], modules: list[ModuleType], request: InputRequest) -> tuple[str, Call]:
    for each in built:
        if each.example is not None:
            return each.source, each.example
    parameters, described = Parameters(built[0].function), {spec.name for spec in request.specs}
    is_described = (
        parameters.named and described >= parameters.named.keys() and not parameters.takes_more_args
    )
    module = next(filter(_defining("get_inputs"), modules), None)
    if module is None or is_described:
        return "get_inputs()", Call()
    needed = not (described and described >= set(parameters.required))
    return "get_inputs()", from_helper(module, "get_inputs", parameters, needed=needed)
