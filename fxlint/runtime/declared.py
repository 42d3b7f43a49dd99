"""The input ranges that the project's settings declare for a compiled model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from fxlint.capture.core.program import Declaration, Program, at_sizes
from fxlint.rules import all_rules
from fxlint.sandbox.structure import positional_names, tensors_in
from fxlint.settings import configured_entry
from fxlint.targets.specs import TensorSpec, parse_specs


class DeclaredInputs:
    def __init__(self, function: Callable[..., Any] | None) -> None:
        self._function = function
        entry = function and configured_entry(function, all_rules())
        specs = parse_specs(entry.inputs, entry.options.dims) if entry else ()
        self._specs = {spec.name: spec for spec in specs if isinstance(spec, TensorSpec)}
        self.has_specs = bool(self._specs)
        self._names: list[str] = []

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The tensors among the arguments of a call, by name."""
        if len(args) > len(self._names):
            self._names = positional_names(self._function or print, len(args))
        found = {}
        for name, value in (*zip(self._names, args, strict=False), *kwargs.items()):
            if isinstance(value, torch.Tensor):
                found[name] = value
            else:
                found.update(tensors_in(value, name))
        return found

    def ranges(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, Any, Any]]:
        """Each name with its ends. An end such as `N-1` takes N from the shapes of this call."""
        specs = [spec for spec in self._specs.values() if spec.name in tensors]
        sizes = {
            size.name: length
            for spec in specs
            for size, length in zip(spec.shape, tensors[spec.name].shape, strict=False)
            if isinstance(size, sympy.Symbol)
        }
        for spec in specs:
            ends = (at_sizes(end, sizes) for end in (spec.low, spec.high))
            low, high = (None if isinstance(end, sympy.Expr) else end for end in ends)
            if low is not None or high is not None:
                yield spec.name, low, high

    def program(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program | None:
        """A call with its declared ranges, for the analysis. None if there are none."""
        if self._function is None or not self._specs:
            return None
        ranges = self.ranges(self.tensors(args, kwargs))
        program = Program(self._function, tuple(args), kwargs)
        return replace(program, declared={name: Declaration(None, low, high) for name, low, high in ranges})
