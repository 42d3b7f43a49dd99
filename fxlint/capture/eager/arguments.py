"""The program's arguments as sources of the graph."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from fxlint.capture.core.graph import Source
from fxlint.capture.core.program import Declaration, Program, at_sizes
from fxlint.capture.core.recorder import Recorder
from fxlint.finding import Unchecked
from fxlint.sandbox.state import is_opaque_iterator
from fxlint.sandbox.structure import found_in, tensors_in
from fxlint.sandbox.weightless.tensors import has_no_values, sample_of
from fxlint.torch_compat.dispatch import gradient_hooks_of, map_leaves, without_modes
from fxlint.torch_compat.wrappers import is_opaque


class Gradients(Enum):
    """Which float inputs carry gradient besides those that require it. A mask never does."""

    OF_ALL = auto()
    IF_NONE_IS_MARKED = auto()
    """All of them, unless some input or weight requires gradient."""
    AS_MARKED = auto()


@dataclass
class Arguments:
    recorder: Recorder
    program: Program
    named_sizes: set[str]
    """The sizes that vary. The others keep the example's value."""
    gradients: Gradients
    is_any_marked: bool
    leaves: dict[fx.Node, torch.Tensor] = field(default_factory=dict)
    """The tensors to differentiate by."""
    optional: set[fx.Node] = field(default_factory=set)
    """The leaves whose gradient is taken only in case it is needed."""
    given: dict[str, tuple[torch.Tensor, fx.Node]] = field(default_factory=dict)
    """By path, each tensor that the program gets, with its node."""

    def prepared(self) -> tuple[list[Any], dict[str, Any]]:
        """Copies of the positional and the keyword arguments."""
        program = self.program
        for name in sorted(self.named_sizes & program.example_sizes.keys()):
            self.recorder.symbols.name_size(name, program.example_sizes[name])
        args = list(map(self._prepared, program.positional_names, program.args))
        return args, {name: self._prepared(name, value) for name, value in program.kwargs.items()}

    def note_outputs(self, outputs: Sequence[torch.Tensor]) -> None:
        """A function that returns one number is a loss. As in torch's, what follows its input is a target."""
        if not self.is_any_marked and len(outputs) == 1 and not outputs[0].dim():
            self.optional.update(list(self.leaves)[1:])

    def _prepared(self, name: str, value: Any) -> Any:
        declared = self._declared(name)
        if type(value) is int and declared.low is not None and declared.low == declared.high:
            return self._symbolic(declared.low, value)
        if is_opaque_iterator(value):
            detail = f"what `{name}` yields is fixed to the example's"
            self.recorder.recording.unchecked.append(Unchecked("scalar", detail))
            with suppress(TypeError):  # A generator has no copy, and so is used up.
                return copy.copy(value)
        # A tensor that is made of an array's values is an input too.
        self.recorder.decisions.has_exported |= any(
            each.size > 1 for _, each in found_in(value, np.ndarray, name)
        )
        if paths := {id(tensor): path for path, tensor in tensors_in(value, name)}:
            value = map_leaves(
                lambda each: self._copied(paths[id(each)], each) if isinstance(each, torch.Tensor) else each,
                value,
            )
        for path, tensor in tensors_in(value, name):  # Those in an object of the user's own class remain.
            if self.recorder.memory.read(tensor) is None:
                self.recorder.add_source(tensor, Source("input", path, tensor.detach(), self._limits(path)))
            self.given[path] = tensor, self.recorder.node_of(tensor)
        return value

    def _copied(self, path: str, example: torch.Tensor) -> torch.Tensor:
        recorder, leaf = self.recorder, example.detach().clone()
        if (shape := self._declared(path).shape) is not None:
            leaf = recorder.symbols.wrap(leaf, list(map(self._symbolic, shape, example.shape)))
        is_wanted = self.gradients is Gradients.OF_ALL or (
            self.gradients is Gradients.IF_NONE_IS_MARKED and not self.is_any_marked
        )
        is_assumed = is_wanted and not example.requires_grad and may_carry_gradient(example)
        source = Source("input", path, example.detach(), self._limits(path), gradient_is_assumed=is_assumed)
        node = recorder.add_source(leaf, source)
        if not (example.requires_grad or is_assumed):
            return leaf
        self.leaves[node] = leaf.requires_grad_()
        for hook in gradient_hooks_of(example):
            leaf.register_hook(hook)  # type: ignore[no-untyped-call,unused-ignore]
        if is_assumed and self.is_any_marked:
            self.optional.add(node)
        # The program may write to its argument, which autograd forbids on a leaf.
        with recorder.running():
            return leaf.clone()

    def _declared(self, path: str) -> Declaration:
        return self.program.declared.get(path, Declaration())

    def _limits(self, path: str) -> Declaration:
        declared = self._declared(path)
        return Declaration(None, self._resolved(declared.low), self._resolved(declared.high))

    def _resolved(self, expr: Any) -> Any:
        sizes = self.program.example_sizes
        return at_sizes(expr, {name: sizes[name] for name in sizes.keys() - self.named_sizes})

    def _symbolic(self, expr: Any, example: int) -> Any:
        expr = self._resolved(expr)
        return self.recorder.symbols.named(expr, example) if isinstance(expr, sympy.Expr) else example


def may_carry_gradient(example: torch.Tensor) -> bool:
    """A float input that is not a mask."""
    if not (example.is_floating_point() or example.is_complex()) or example.layout is not torch.strided:
        return False
    if is_opaque(example):
        return False
    with without_modes():
        seen = sample_of(example) if has_no_values(example) else example
        return not (bool(seen.eq(1).any()) and bool((seen.eq(0) | seen.eq(1)).all()))
