"""From the object that a target names to something that can be called on tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fxlint.errors import TargetError
from fxlint.source.executed import noting_files
from fxlint.spelling import quoted
from fxlint.targets.configs import Configs, factory_advice
from fxlint.targets.failure import NeedsArguments, running_user_code
from fxlint.targets.inputs import unpack_exported
from fxlint.targets.isolation import reseed
from fxlint.targets.recipes import evaluated
from fxlint.targets.request import InputRequest
from fxlint.targets.signatures import Call, Parameters, as_call

_KINDS = "a module class, a module, a function of tensors or a function that builds a module"
_NOT_A_FACTORY = "to check the function itself, give its arguments with --input in place of --init"


class Built(NamedTuple):
    function: Callable[..., Any]
    example: Call | None = None
    """The inputs, if it came with some."""
    assumed: tuple[str, ...] = ()
    made_with: Call | None = None
    """The arguments of the constructor or factory, if one was called."""


def build(
    found: Any,
    name: str,
    module: ModuleType,
    init: Mapping[str, Any],
    request: InputRequest,
    *,
    is_secondary: bool = False,
) -> Built:
    """Construct a class or call a factory.

    `is_secondary` says that `get_init_inputs()` is probably meant for another class.
    """
    reseed()
    init = {key: evaluated(each, module) for key, each in init.items()}
    if inspect.isclass(found):
        return _construct(found, name, module, init, is_secondary)
    is_built = isinstance(found, torch.nn.Module | torch.export.ExportedProgram)
    if not is_built and not callable(found):
        raise TargetError(f"`{name}` is {_kind(found)}; a target is {_KINDS}")
    if is_built and init:
        raise TargetError(f"`{name}` is already built, so --init does not apply to it")
    if isinstance(found, torch.export.ExportedProgram):
        return Built(*unpack_exported(found))
    if not is_built and (init or _is_factory(Parameters(found), request)):
        result, assumed, call = _call(found, f"calling `{name}()`", Call(), init, module)
        return Built(*_from_factory(name, result, init), assumed, call)
    return Built(_entry_point(found))


def from_helper(module: ModuleType, name: str, parameters: Parameters, *, needed: bool) -> Call:
    """The arguments that `get_inputs()` or `get_init_inputs()` gives, if the module has that function."""
    helper = vars(module).get(name)
    if not callable(helper):
        return Call()
    reseed()
    with running_user_code(f"`{name}()`"), noting_files():
        result = helper()
    call = _arguments(result, f"`{name}()`")
    try:
        parameters.check(call, f"{name}()")
    except TargetError:
        if needed:
            raise
        return Call()  # It was written for another model in the same file.
    return call


def _entry_point(model: Callable[..., Any]) -> Callable[..., Any]:
    """A Lightning module need not have a `forward` of its own; then its training step is what runs."""
    owner = str(getattr(getattr(model, "forward", None), "__module__", ""))
    has_no_forward = owner.startswith(("lightning.", "pytorch_lightning.", "torch.nn.modules.module"))
    return getattr(model, "training_step", model) if has_no_forward else model


def _construct(
    cls: type, name: str, module: ModuleType, init: Mapping[str, Any], is_secondary: bool
) -> Built:
    if issubclass(cls, torch.autograd.Function):
        raise TargetError(f"`{name}` is an autograd Function; check a function that calls `{name}.apply`")
    if not any("__call__" in vars(base) for base in cls.__mro__):
        raise TargetError(f"the class `{name}` is not an nn.Module; a target is {_KINDS}")
    parameters = Parameters(cls)
    needed = not {key.partition(".")[0] for key in init} >= set(parameters.required)
    defaults = from_helper(module, "get_init_inputs", parameters, needed=needed and not is_secondary)
    doing = f"constructing `{name}`"
    try:
        instance, assumed, call = _call(cls, doing, defaults, init, module)
    except TargetError:
        if not is_secondary or not (defaults.args or defaults.kwargs):
            raise
        instance, assumed, call = _call(cls, doing, Call(), init, module)
    return Built(_entry_point(instance), None, assumed, call)


def _call(
    maker: Callable[..., Any], doing: str, defaults: Call, init: Mapping[str, Any], module: ModuleType
) -> tuple[Any, tuple[str, ...], Call]:
    """The result, what was assumed of the arguments, and the arguments."""
    parameters, configs = Parameters(maker), Configs(maker, module)
    reseed()
    call = parameters.updated(defaults, configs.arguments(init, defaults))
    missing = parameters.missing(call)
    classes = {name: configs.by_default(name) for name in missing}
    if not all(classes.values()):
        raise NeedsArguments(f"{doing} needs {quoted(missing)}\n{_ask_for_init(maker, missing, configs)}")
    call = parameters.updated(call, configs.arguments({name: {} for name in missing}, call))
    assumed = tuple(f"the defaults of `{cls}` for `{name}`" for name, cls in classes.items())
    reseed()
    try:
        with running_user_code(doing), noting_files():
            return maker(*call.args, **call.kwargs), assumed, call
    except TargetError as error:
        if not missing:
            raise
        # A config's defaults are often placeholders, such as a vocabulary of -1.
        remarks = "".join(f"\nnote: {configs.remark_on(name)}" for name in missing)
        flags = " ".join(map(configs.flags_for, missing))
        raise NeedsArguments(f"with {flags}, {error}{remarks}", error.location) from error.__cause__


def _ask_for_init(maker: Callable[..., Any], missing: list[str], configs: Configs) -> str:
    advice = f"help: add {' '.join(map(configs.flags_for, missing))}"
    remarks = [remark for name in missing if (remark := configs.remark_on(name))]
    if not inspect.isclass(maker):
        advice += f"\nhelp: {_NOT_A_FACTORY}"
    elif len(remarks) < len(missing):
        arguments = ", ".join(map(configs.source_for, Parameters(maker).required))
        advice += f"\nhelp: or {factory_advice(maker, arguments)}"
    return "\nnote: ".join([advice, *remarks])


def _is_factory(parameters: Parameters, request: InputRequest) -> bool:
    takes_inputs = parameters.required or parameters.takes_more_args
    return not takes_inputs and not any(spec.name in parameters.named for spec in request.specs)


def _from_factory(name: str, result: Any, init: Mapping[str, Any]) -> tuple[Callable[..., Any], Call | None]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    model = result[0] if is_pair else result
    call = None
    if isinstance(model, torch.export.ExportedProgram):
        model, call = unpack_exported(model)
    if not callable(model) or inspect.isclass(model):
        problem = f"`{name}()` returned {_kind(result)}; it must return a module or (module, inputs)"
        raise TargetError(f"{problem}\nhelp: {_NOT_A_FACTORY}" if init else problem)
    return _entry_point(model), _arguments(result[1], f"`{name}()`") if is_pair else call


def _arguments(inputs: Any, source: str) -> Call:
    call = as_call(inputs)
    if call is None:
        raise TargetError(
            f"{source} gave {_kind(inputs)} as the arguments; "
            "give a tuple or list of positional arguments, or a dict of keyword arguments"
        )
    return call


def _kind(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
