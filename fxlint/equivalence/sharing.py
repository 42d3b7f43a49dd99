"""Gives the two programs the same weights, on copies."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fxlint.capture.core.program import Program
from fxlint.capture.eager.copies import in_dtype, materialised
from fxlint.config import Options
from fxlint.equivalence.running import Side
from fxlint.equivalence.shadow_memory import has_shadow
from fxlint.errors import TargetError
from fxlint.sandbox.structure import module_behind, modules_of, owned_tensors
from fxlint.spelling import counted, quoted

_STATISTICS = ("running_mean", "running_var", "_u", "_v", "weight_u", "weight_v")
"""The buffers that batch norm and spectral norm keep up to date."""


@dataclass(frozen=True)
class Pair:
    sides: tuple[Side, Side]
    example: Program
    notes: tuple[str, ...]
    are_copies: bool
    """Whether the shared weights are ours to change."""
    hint: str | None = None
    """What was not shared, and may explain a difference."""


def make_pair(
    programs: tuple[Program, Program], names: tuple[str, str], options: Options, *, share: bool, opt_out: str
) -> Pair:
    """`opt_out` spells the option that turns `share` off."""
    given = [materialised(each) for each in programs]
    copies = [replace(each, function=_copied(each.function)) for each in given]
    old = [_weights(each.function) for each in given]
    is_copy = [module_behind(each.function) is not None for each in given]
    notes, hint = [], None
    matches = _identical(*old)
    if share and all(old) and (all(is_copy) or (any(is_copy) and not matches)):
        matches, how = _matched(old[0], old[1], names, opt_out)
        taker = int(is_copy[1])  # The modules that a function refers to are the user's, and stay as they are.
        new = [_weights(each.function) for each in copies]
        for pair in matches.items():
            source, target = (new[n][pair[n]].detach() for n in (1 - taker, taker))
            target.copy_(source.reshape(target.shape))
            if all(is_copy):
                source.copy_(target.reshape(source.shape))  # If one is narrower, both get its rounding.
        notes.append(f"`{names[taker]}` took {_counts(old[0], matches)} from `{names[1 - taker]}`, {how}")
        hint = _unequal_buffers(copies)
    elif any(len(each) > len(matches) for each in old):
        matches = _equal(*old) | matches
        if all(len(each) > len(matches) for each in old):
            why = "" if any(is_copy) else ", as the modules that a function refers to cannot be copied"
            hint = f"each kept its own weights{why}, and they are not the same"
    if options.dtype and any(own and not copied for own, copied in zip(old, is_copy, strict=True)):
        raise TargetError("the dtype cannot apply to a module that a function refers to; cast it yourself")
    cast = [in_dtype(each, options.dtype) if options.dtype else each for each in copies]

    sides = []
    for position, (name, before, program) in enumerate(zip(names, copies, cast, strict=True)):
        own, originals = _weights(program.function), owned_tensors(before.function)
        weights = {pair[0]: own[pair[position]] for pair in matches.items()}
        narrowed = [
            (tensor, originals[path])
            for path, tensor in owned_tensors(program.function).items()
            if path not in own and has_shadow(tensor) and not tensor.is_complex()
            if tensor.itemsize < originals[path].itemsize
        ]
        sides.append(Side(name, program.function, weights, narrowed, options=options))
    return Pair((sides[0], sides[1]), cast[0], tuple(notes), all(is_copy), hint)


def _copied(function: Any) -> Callable[..., Any]:
    module = module_behind(function)
    if module is None:
        return function  # type: ignore[no-any-return]
    # A computed attribute, such as the weight under `weight_norm`, cannot be deep-copied.
    computed = {
        id(each): each.detach().clone() for each in owned_tensors(module).values() if not each.is_leaf
    }
    try:
        with torch.inference_mode(False):
            copied = copy.deepcopy(module, computed)
    except (TypeError, RuntimeError) as error:
        raise TargetError(
            f"`{type(module).__name__}` cannot be copied: {error}\n"
            "help: to compare it with its own weights, wrap it, as in `lambda x: model(x)`"
        ) from error
    return copied if module is function else MethodType(function.__func__, copied)


def _weights(function: Any) -> dict[str, Tensor]:
    """What is learned. Other buffers are code, such as a table of positions, and can hold the bug."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, module in modules_of(function).items():
        statistics = [each for each in module.named_buffers(recurse=False) if each[0] in _STATISTICS]
        for name, tensor in (*module.named_parameters(recurse=False), *statistics):
            found.setdefault(id(tensor), (f"{path}.{name}" if path else name, tensor))
    return dict(found.values())


def _identical(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, str]:
    names = {id(tensor): name for name, tensor in second.items()}
    return {name: names[id(tensor)] for name, tensor in first.items() if id(tensor) in names}


def _equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, str]:
    """The weights with the same values. Constant ones, such as a fresh bias, say nothing of their role."""
    matches: dict[str, str] = {}
    for name, tensor in first.items():
        values = tensor.detach().flatten()
        for other, candidate in second.items() if bool((values != values[:1]).any()) else ():
            is_alike = _kind(tensor) == _kind(candidate) and other not in matches.values()
            if is_alike and torch.equal(values, candidate.detach().flatten().to(values)):
                matches[name] = other
                break
    return matches


def _kind(tensor: Tensor) -> Hashable:
    """Axes of length 1 do not count, so a linear layer matches a pointwise convolution."""
    return isinstance(tensor, nn.Parameter), tuple(size for size in tensor.shape if size != 1)


def _matched(
    first: Mapping[str, Tensor], second: Mapping[str, Tensor], names: tuple[str, str], opt_out: str
) -> tuple[dict[str, str], str]:
    matches = {name: name for name in first if name in second and _kind(first[name]) == _kind(second[name])}
    by_name = len(matches)

    def rest() -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        taken = set(matches.values())
        return (
            {name: each for name, each in first.items() if name not in matches},
            {name: each for name, each in second.items() if name not in taken},
        )

    matches |= _equal(*rest())
    left, right = rest()
    for name, tensor in left.items():
        if other := next((other for other, each in right.items() if _kind(each) == _kind(tensor)), None):
            matches[name] = other
            del right[other]
    if any(rest()):
        lines = [
            f"note: only `{name}` has {_listed(own)}" for name, own in zip(names, rest(), strict=True) if own
        ]
        advice = f"help: load matching weights into both yourself, and pass {opt_out}"
        raise TargetError("\n".join(["the weights cannot be shared, as their shapes differ", *lines, advice]))
    if by_name == len(matches):
        return matches, "by name"
    renamed = [f"`{name}` as `{other}`" for name, other in matches.items() if name != other]
    more = f" and {len(renamed) - 3} more" if len(renamed) > 3 else ""
    how = "by name, or else by order and shape" if by_name else "by order and shape"
    return matches, f"{how}: {', '.join(renamed[:3])}{more}"


def _listed(weights: Mapping[str, Tensor]) -> str:
    return quoted((f"{name} {list(each.shape)}" for name, each in weights.items()), 5)


def _counts(weights: Mapping[str, Tensor], matches: Mapping[str, str]) -> str:
    parameters = sum(isinstance(weights[name], nn.Parameter) for name in matches)
    parts = [(parameters, "parameter"), (len(matches) - parameters, "running statistic")]
    return " and ".join(counted(*part) for part in parts if part[0])


def _unequal_buffers(programs: list[Program]) -> str | None:
    first, second = (owned_tensors(each.function) for each in programs)
    names = [
        name
        for name, tensor in first.items()
        if name in second and tensor.layout is second[name].layout is torch.strided
        if tensor.shape == second[name].shape and not name.endswith("num_batches_tracked")
        if not torch.allclose(tensor, second[name].to(tensor), rtol=1e-3, atol=1e-4, equal_nan=True)
    ]
    return f"buffers are not shared, and the two hold other values in {quoted(names, 4)}" if names else None
