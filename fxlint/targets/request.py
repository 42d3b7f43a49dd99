"""Everything that the user said about a target's inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from fxlint.config import Options
from fxlint.errors import UsageError
from fxlint.limits import limited
from fxlint.spelling import suggest
from fxlint.targets.discovery.precedents import Precedent
from fxlint.targets.expressions import check_magnitude
from fxlint.targets.paths import root_of
from fxlint.targets.specs import Spec, parse_specs, quantities_in, sizes_in


class Dialect(Enum):
    """How a message spells its advice: as flags, or as arguments of `fxlint.check`."""

    COMMAND_LINE = auto()
    PYTHON = auto()

    def inputs(self, *specs: str) -> str:
        if self is Dialect.PYTHON:
            return "inputs=[" + ", ".join(f'"{spec}"' for spec in specs) + "]"
        return " ".join(f'--input "{spec}"' for spec in specs)

    def dim(self, name: str, span: str) -> str:
        return f'dims={{"{name}": "{span}"}}' if self is Dialect.PYTHON else f"--dim {name}={span}"


@dataclass(frozen=True)
class InputRequest:
    specs: tuple[Spec, ...] = ()
    dims: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    dim_examples: Mapping[str, int] = field(default_factory=dict)
    dialect: Dialect = Dialect.COMMAND_LINE
    eval: bool = False
    """Whether the model will be checked in eval mode, where it may take other inputs."""
    shared: frozenset[str] = frozenset()
    """The names of the specs that are meant for any target which takes them."""

    def for_parameters(self, names: Collection[str]) -> InputRequest:
        """Without the shared specs that none of these parameters receives."""
        specs = tuple(
            each for each in self.specs if each.name not in self.shared or root_of(each.name) in names
        )
        dropped = set(self.size_names) - {name for spec in specs for name in sizes_in(spec)}
        dims = {name: span for name, span in self.dims.items() if name not in dropped}
        examples = {name: size for name, size in self.dim_examples.items() if name not in dropped}
        return replace(self, specs=specs, dims=dims, dim_examples=examples)

    @property
    def size_names(self) -> list[str]:
        return list(dict.fromkeys(name for spec in self.specs for name in sizes_in(spec)))


def make_request(
    specs: Iterable[str], options: Options, dialect: Dialect, shared: Iterable[str] = ()
) -> InputRequest:
    """Parse the specs, and check that they use every size that was given a range.

    `shared` has those among them that are meant for any target which takes them.
    """
    names = frozenset(spec.name for spec in parse_specs(shared, options.dims))
    parsed = parse_specs(specs, options.dims)
    request = InputRequest(parsed, options.dims, options.dim_examples, dialect, options.eval, names)
    greatest, used = {name: high for name, (_, high) in options.dims.items()}, request.size_names
    limited(used, "named sizes")
    for spec in request.specs:
        for quantity in quantities_in(spec):
            check_magnitude(quantity, greatest)
    for name in options.dims:
        if name not in used:
            advice = dialect.inputs(f"x=float32[{name},8]")
            raise UsageError(
                f"no input uses the size `{name}`{suggest(name, used, 'the inputs use')}\n"
                f"help: name an axis with it, as in {advice}"
            )
    return request


@dataclass(frozen=True)
class InitRequest:
    """Everything that is known of a target's constructor arguments."""

    values: Mapping[str, Any] = field(default_factory=dict)
    shared: frozenset[str] = frozenset()
    """The names among them that are meant for any class which takes them."""
    precedents: tuple[Precedent, ...] | None = None
    """How the project constructs the class, if that has been looked up."""

    def for_parameters(self, names: Collection[str]) -> dict[str, Any]:
        values = self.values.items()
        return {name: value for name, value in values if name not in self.shared or root_of(name) in names}
