"""The inputs that a model describes itself, as Lightning, transformers and timm have it do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from fxlint.targets.inference.guess import B, C, Guess, S, T
from fxlint.targets.inference.roles import Role, as_integer, role_of, word_of
from fxlint.targets.paths import Accessor
from fxlint.targets.signatures import Call, Parameters, as_call
from fxlint.targets.specs import Spec, TensorSpec, ValueSpec

_SIZE_ATTRIBUTES = {
    S: ("image_size", "img_size", "sample_size", "input_resolution"),
    C: ("num_channels", "in_chans", "in_channels"),
}


def declared_inputs(model: Any, parameters: Parameters, float_dtype: str) -> list[Spec]:
    """Specs for the model's own example. Its values are often zeros or unset memory, so they are ignored."""
    for call in _examples(model, parameters):
        arguments = parameters.by_name(call)
        if parameters.rest:
            arguments[parameters.rest] = call.args[len(parameters.positional) :]
        return [spec for name, value in arguments.items() for spec in _described(name, value)]
    for attribute in ("pretrained_cfg", "default_cfg"):
        config = _attribute(model, attribute)
        size = config.get("input_size") if isinstance(config, Mapping) else None
        if isinstance(size, tuple | list) and parameters.positional:
            return [TensorSpec(parameters.positional[0], float_dtype, (B, *size))]
    return []


def main_input(model: Any, parameters: Parameters) -> str | None:
    """The parameter to fill when none is required."""
    name = _attribute(model, "main_input_name")
    return name if name in parameters.named else next(iter(parameters.positional), None)


def with_stated_sizes(guess: Guess, model: Any) -> Guess:
    """Start from the sizes that the model or its config keeps, such as `image_size`."""
    config = _attribute(model, "config")
    holders = [model, config, _attribute(config, "vision_config"), _attribute(model, "patch_embed")]
    for symbol, names in _SIZE_ATTRIBUTES.items():
        if size := stated_size(holders, names):
            guess = guess.resized(symbol, size)
    longest = stated_size(holders, ("block_size", "max_position_embeddings", "max_seq_len", "max_len"))
    return guess.resized(T, longest) if longest and longest < guess.length(T) else guess


def stated_size(holders: list[Any], names: tuple[str, ...]) -> int | None:
    for value in (_attribute(holder, name) for holder in holders for name in names):
        size = value[0] if isinstance(value, tuple | list) and value else value
        if type(size) is int and size > 0:
            return size
    return None


def _examples(model: Any, parameters: Parameters) -> Iterator[Call]:
    example = _attribute(model, "example_input_array")
    # Lightning spreads a tuple or a dict over the parameters, and passes a list as one argument.
    call = Call((example,)) if isinstance(example, list) else as_call(example)
    if call is not None:
        is_one_dict = not call.kwargs.keys() <= parameters.named.keys() and not parameters.takes_more_keywords
        yield Call((example,)) if is_one_dict else call
    dummies = _attribute(model, "dummy_inputs")
    # Every transformers model has these, and they are token ids even where it takes images or sound.
    if isinstance(dummies, Mapping) and main_input(model, parameters) in dummies:
        yield Call(kwargs={name: value for name, value in dummies.items() if name in parameters.named})


def _described(name: str, value: Any) -> Iterator[Spec]:
    if isinstance(value, torch.Tensor):
        spec = TensorSpec(name, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        role = role_of(word_of(name))
        if value.dtype == torch.bool:
            yield spec
        elif role is Role.MASK:
            yield replace(as_integer(spec, word_of(name)), dtype=spec.dtype)
        elif role in (Role.LENGTHS, Role.EDGES) and not value.is_floating_point() and value.numel():
            yield replace(spec, low=int(value.min()), high=int(value.max()))
        else:
            yield spec
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _described(f"{name}{Accessor(key)}", item)
    elif value is None or isinstance(value, int | float | str):
        yield ValueSpec(name, value)


def _attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except Exception:  # A property, such as `dummy_inputs`, may fail for a config that it did not foresee.
        return None
