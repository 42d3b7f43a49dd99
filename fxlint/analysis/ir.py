"""The values of a graph, the fact on each, and the alarms at which a fault can start.

docs/development/architecture.md lists the invariants of a fact.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import TYPE_CHECKING, Any

from fxlint.domain.dtypes import DType
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Shape
from fxlint.domain.specials import Cause, Special
from fxlint.finding import Location
from fxlint.ops.call import AxisMap, Flag, Result
from fxlint.ops.table import OpModel
from fxlint.ops.traits import Trait

if TYPE_CHECKING:
    from torch import fx

    from fxlint.capture.core.graph import NodeInfo


class Imprecision(IntFlag):
    """How a likely range may overstate what really occurs, and so what it is no evidence for."""

    NONE = 0
    SIGN = 1
    """It may never get to the other side of 0, as with a quadratic form."""
    ENDS = 2
    """It may stop well short of its ends, as a difference of related values does."""
    SIZE = 4
    """It may be orders of magnitude too wide, as a quotient of related values is."""
    ALL = SIGN | ENDS | SIZE


@dataclass(eq=False, slots=True)
class Fact:
    """Never changed once made. Freezing it would make that three times as slow."""

    proven: Range
    likely: Range
    specials: tuple[Special, ...] = ()
    taint: frozenset[Alarm] = frozenset()
    """The alarms whose NaN or inf can be in the tensor."""
    finite_taint: frozenset[Alarm] = frozenset()
    """The alarms that can have left finite but wrong values in it."""
    imprecision: Imprecision = Imprecision.NONE
    is_unconstrained: bool = False
    """The likely range comes from an integer input of which nothing is known: evidence for wrapping only."""

    @property
    def is_constant(self) -> bool:
        return self.proven.is_constant


FactOf = Callable[["Value"], Fact]


@dataclass(eq=False, repr=False)
class Value:
    """One result of one op. Calls that repeat an earlier one, on the same values, share its `Value`."""

    index: int
    node: fx.Node
    info: NodeInfo
    name: str
    model: OpModel | None
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: list[Result | None]
    inputs: tuple[Value, ...] = field(init=False)
    """The distinct arguments whose values matter."""
    position: int = 0
    operands: tuple[Value, ...] = field(init=False)
    """The distinct arguments, with one that only lends its shape."""
    first: Value | None = field(init=False)
    """The first argument, if it is a tensor."""
    dtype: DType = field(init=False)
    shape: Shape = field(init=False)
    traits: frozenset[Trait] = field(init=False)
    is_movement: bool = field(init=False)
    is_respelled: bool = False
    """Whether its name and arguments are canonical ones, and not those of its node."""
    fact: Fact = field(init=False)
    axis_maps: dict[Value, AxisMap] = field(default_factory=dict)
    users: list[Value] = field(default_factory=list)
    origins: int = 0
    """One bit for each input, parameter, random draw or learned layer that it depends on directly."""
    is_weight: bool = False
    """Whether it is made of parameters and constants alone."""
    round: int = 0
    """For a product, how many rounds of a loop have made both of its factors anew."""
    derivative_of: Value | None = None
    """For a step in one of torch's derivatives, the op. In a second derivative that is such a step too."""
    alarm: Alarm | None = None
    flags: Sequence[Flag] = ()
    """The hazards that the op is not proven free of."""
    is_proven_safe: bool = False
    """Whether the op is free of every hazard, wrap-around included."""
    is_positive_by_contract: bool = False
    """For an input, whether its example is positive and the program takes for granted that it is."""
    is_meant_non_finite: bool = False
    """For a source, whether its NaN or inf is a mask's, or one that the program tests for."""

    def __post_init__(self) -> None:
        self.traits = self.model.traits if self.model else frozenset()
        self.is_movement = Trait.MOVEMENT in self.traits
        self.first = self.args[0] if self.args and isinstance(self.args[0], Value) else None
        arguments = (*self.args, *self.kwargs.values())
        self.inputs = self.operands = tuple(dict.fromkeys(values_in(arguments)))
        if self.model and self.model.shape_only:
            self.inputs = tuple(dict.fromkeys(values_in(arguments[bool(self.args) :])))
        self.stand_for(self.position)

    def stand_for(self, position: int) -> None:
        """Be this one of the op's results."""
        result = self.results[position]
        assert result is not None
        self.position, self.dtype, self.shape = position, result.dtype, result.shape

    def __repr__(self) -> str:
        return f"%{self.index}:{self.name}"

    def respell(
        self, name: str, model: OpModel | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self.name, self.model, self.args, self.kwargs, self.is_respelled = name, model, args, kwargs, True
        self.__post_init__()

    def has(self, *traits: Trait) -> bool:
        """Whether the op has any of these traits."""
        return not self.traits.isdisjoint(traits)

    @property
    def location(self) -> Location | None:
        return self.info.site.location

    @property
    def is_pointwise(self) -> bool:
        return Trait.POINTWISE in self.traits or (Trait.ELEMENTWISE_LOSS in self.traits and bool(self.shape))

    @property
    def is_copy(self) -> bool:
        """Whether each element is one of the first argument's, at most rounded."""
        return self.has(Trait.MOVEMENT, Trait.CAST) or self.name == "fxlint::approximately"

    @property
    def is_total(self) -> bool:
        """Whether the op adds up elements, or terms of a loss."""
        return self.has(Trait.TOTAL) or (self.has(Trait.ELEMENTWISE_LOSS, Trait.ADDITION) and not self.shape)

    @property
    def saturates(self) -> bool:
        """Whether making NaN or inf finite is part of the op's purpose."""
        return self.model is not None and self.model.saturates

    @property
    def has_non_finite_literal(self) -> bool:
        """Whether an argument such as a fill value is NaN or infinite."""
        numbers = (each for each in (*self.args, *self.kwargs.values()) if isinstance(each, float))
        return not (self.has(Trait.NORM) or all(map(math.isfinite, numbers)))

    @property
    def is_cast(self) -> bool:
        return self.has(Trait.CAST)

    def argument(self, position: int, name: str = "", default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclass(frozen=True)
class CauseSet:
    """Causes that together bring an alarm about."""

    causes: frozenset[Cause]
    extent: int
    value: Any = None
    """What they make the operand at fault."""


@dataclass(frozen=True)
class LostGuard:
    """A small constant that rounds away."""

    value: Value
    written: float
    rounded: float


@dataclass(eq=False)
class Alarm:
    """An op that is not proven free of a hazard, with the evidence that it happens and where it leads."""

    value: Value
    flag: Flag
    is_certain: bool = False
    """It happens for every input."""
    by_range: bool = False
    """The likely range passes a limit, or holds nothing but the bad point somewhere."""
    cause_sets: list[CauseSet] = field(default_factory=list)
    cancellation: Value | None = None
    """The difference whose rounding error brings it about."""
    lost_guard: LostGuard | None = None
    is_tested_for: bool = False
    """The program compares the operand with the bad point, so it expects to meet it."""
    needs: Value | None = None
    """The input that must be positive, if that is all that the op asks for."""
    slope_of: Value | None = None
    """For an alarm in one of torch's derivatives, the forward op."""
    in_formula: Hazard | None = None
    """For a derivative that is only known not to be finite, the hazard that its formula meets."""
    on_unlikely_path: bool = False

    merged_into: Alarm | None = None
    """An earlier alarm of the same line, which stands for it in a taint that has grown large."""
    consequences: list[tuple[Value, Hazard]] = field(default_factory=list)
    """The later ops that go wrong only because of it."""
    raises_at: Value | None = None
    masked_at: Value | None = None
    """Where the forward pass drops the bad value."""
    enters_gradient_at: Value | None = None
    """The forward op whose derivative picks the bad value up."""
    reaches_output: bool = False
    reaches_gradient: bool = False
    needs_optional_gradient: bool = False
    """The only gradient that it reaches is that of an input which is not known to need one."""
    is_observed: bool = False
    """It happened on the example."""
    always_shows: bool = False
    """An output or a gradient holds its NaN or inf for every input."""

    @property
    def hazard(self) -> Hazard:
        return self.flag.hazard

    @property
    def has_evidence(self) -> bool:
        return self.has_cause or self.is_tested_for

    @property
    def has_cause(self) -> bool:
        is_shown = self.is_certain or self.is_observed or self.by_range
        return bool(is_shown or self.cause_sets or self.cancellation or self.lost_guard)

    @property
    def operand(self) -> Value | None:
        return next(iter(operands_at_fault(self.value, self.flag)), None)


def operands_at_fault(value: Value, flag: Flag) -> list[Value]:
    """The argument that a flag blames. Of a list of indices, those that reach as far as it says."""
    operands = list(values_in(value.argument(flag.operand)))
    reaching = [each for each in operands if flag.reach in (each.fact.likely.min, each.fact.likely.max)]
    return reaching if reaching and flag.hazard is Hazard.BAD_INDEX else operands


def values_in(argument: Any) -> Iterator[Value]:
    for item in argument if isinstance(argument, (list, tuple)) else (argument,):
        if type(item) is Value:
            yield item
        elif isinstance(item, (list, tuple)):
            yield from values_in(item)


def substituted(argument: Any, replace: Callable[[Value], Any]) -> Any:
    if type(argument) is Value:
        return replace(argument)
    return (
        [substituted(item, replace) for item in argument] if isinstance(argument, list | tuple) else argument
    )


def key_of(argument: Any) -> Any:
    """Arguments in a hashable form that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(argument, (list, tuple)):
        return tuple([each if type(each) in _OWN_KEYS else key_of(each) for each in argument])
    return argument if type(argument) in _OWN_KEYS else repr(argument)


_OWN_KEYS = (Value, int)


def number_in(argument: Any) -> Any | None:
    """The one number that an argument is, or is filled with."""
    if isinstance(argument, Value):
        return argument.fact.proven.value
    return argument if isinstance(argument, int | float) else None
