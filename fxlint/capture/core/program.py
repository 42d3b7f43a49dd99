"""A callable with example inputs: what capture takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import sympy
import torch

from fxlint.finding import Location
from fxlint.sandbox.structure import owned_tensors, positional_names, tensors_in
from fxlint.sandbox.weightless.tensors import is_made_up


@dataclass(frozen=True)
class Declaration:
    """What the user said about one input tensor. Symbols come from `domain.sizes.size_symbol`."""

    shape: tuple[int | sympy.Expr, ...] | None = None
    low: float | sympy.Expr | None = None
    high: float | sympy.Expr | None = None


@dataclass(frozen=True)
class Construction:
    """How a target's model was got from its module, so that a test can do the same."""

    module: ModuleType
    name: str
    found: Any
    args: tuple[Any, ...] | None = None
    """None if what was found is the model itself, and not its class or factory."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    returns_inputs: bool = False


@dataclass(frozen=True)
class Program:
    """A module or function, and one call of it."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    declared: Mapping[str, Declaration] = field(default_factory=dict)
    """By the name of the parameter that receives the tensor."""
    example_sizes: Mapping[str, int] = field(default_factory=dict)
    """The value that each named size has in the example."""
    unwritten: Mapping[int, tuple[Location, ...]] = field(default_factory=dict)
    """Where each never-initialised tensor was allocated, by its `storage_id`."""
    inferred: tuple[str, ...] = ()
    """The specs of the inputs that nobody gave, as `--input` takes them."""
    is_made_up: bool = False
    """Whether fxlint chose the values of some input, which are then no evidence of anything."""
    assumed: tuple[str, ...] = ()
    """What was assumed in building the model, such as a config's defaults."""
    construction: Construction | None = None
    inferred_init: tuple[str, ...] = ()
    """The constructor arguments that nobody gave, as `--init` takes them."""
    with_optional_inputs: Callable[[], Program | None] | None = None
    """If the inputs were inferred, makes the call that has the optional tensors too."""
    with_other_guesses: Callable[[], Iterator[tuple[Program, str]]] | None = None
    """Builds the model with other values for the invented constructor arguments, and says which."""

    @property
    def positional_names(self) -> list[str]:
        return positional_names(self.function, len(self.args))

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        """The tensors among the arguments, by path, such as `batch['image']`."""
        named = [*zip(self.positional_names, self.args, strict=True), *self.kwargs.items()]
        return {path: tensor for name, value in named for path, tensor in tensors_in(value, name)}

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The inputs, weights and buffers."""
        return [*self.inputs.values(), *owned_tensors(self.function).values()]


def is_weightless(program: Program) -> bool:
    """Whether any weight, buffer or input lacks its real values, so that the program cannot really run."""
    return any(map(is_made_up, program.tensors))


def at_sizes(expression: Any, sizes: Mapping[str, int]) -> Any:
    """An expression such as `N-1` with these sizes put in: a plain number, unless other sizes remain."""
    if not isinstance(expression, sympy.Expr):
        return expression
    value = expression.xreplace(
        {each: sympy.Integer(sizes[each.name]) for each in expression.free_symbols if each.name in sizes}
    )
    return value if value.free_symbols else int(value) if value.is_Integer else float(value)
