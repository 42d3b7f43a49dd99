"""Everything that the user said about a target's inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from fxlint.config import Options
from fxlint.errors import UsageError
from fxlint.limits import limited
from fxlint.spelling import suggest
from fxlint.targets.expressions import check_magnitude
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

    @property
    def size_names(self) -> list[str]:
        return list(dict.fromkeys(name for spec in self.specs for name in sizes_in(spec)))


def make_request(specs: Iterable[str], options: Options, dialect: Dialect) -> InputRequest:
    """Parse the specs, and check that they use every size that was given a range."""
    request = InputRequest(
        parse_specs(specs, options.dims), options.dims, options.dim_examples, dialect, options.eval
    )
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
