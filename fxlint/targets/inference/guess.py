"""A candidate for the missing inputs: specs whose axes share named sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import sympy

from fxlint.domain.sizes import size_symbol
from fxlint.targets.expressions import Quantity, evaluate
from fxlint.targets.paths import is_within
from fxlint.targets.specs import SizeSpec, Spec, TensorSpec, ValueSpec, spec_text

Shape = tuple[Quantity, ...]

# Batch, channels, edges, heads, nodes, time, features, the sides of an image and of a volume, and a sound.
# They differ, so that a size in an error tells which axis it came from, and they divide by much.
FIRST_SIZES = {"B": 2, "C": 3, "E": 40, "H": 4, "N": 20, "T": 16, "D": 24, "S": 64, "V": 32, "W": 8192}
B, C, E, H, N, T, D, S, V, W = map(size_symbol, FIRST_SIZES)

SIGNALS = {3: (B, C, T), 4: (B, C, S, S), 5: (B, C, V, V, V)}
"""What convolutions take, by rank."""
FEATURES = {0: (), 1: (B,), 2: (B, D), 3: (B, T, D), 4: (B, H, T, D), 5: (B, T, C, S, S)}


@cache
def stem(axis: Quantity) -> str:
    """The shared size from which an input's own size, such as `D@context[2]`, was parted."""
    return str(axis).partition("@")[0]


def _is_own(axis: Quantity) -> bool:
    return isinstance(axis, sympy.Symbol) and "@" in axis.name


@dataclass(frozen=True)
class Guess:
    specs: Mapping[str, Spec] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=FIRST_SIZES.copy)
    settled: frozenset[str] = frozenset()
    """The sizes that a weight or a given input decides."""
    annotated: frozenset[str] = frozenset()
    """The inputs whose rank and dtype the signature states."""

    @cached_property
    def concrete(self) -> tuple[Spec, ...]:
        """The specs with a number for every size."""
        return tuple(map(self._in_numbers, self.specs.values()))

    @cached_property
    def key(self) -> frozenset[str]:
        return frozenset(map(spec_text, self.concrete))

    def tensors(self, names: Iterable[str] | None = None) -> list[TensorSpec]:
        specs = (self.specs.get(name) for name in (self.specs if names is None else names))
        return [spec for spec in specs if isinstance(spec, TensorSpec)]

    def length(self, axis: Quantity) -> int:
        return self.sizes[axis.name] if isinstance(axis, sympy.Symbol) else int(evaluate(axis, self.sizes))

    def shape_of(self, spec: TensorSpec) -> tuple[int, ...]:
        return tuple(map(self.length, spec.shape))

    def in_symbols(self, shape: Iterable[int]) -> Shape:
        """A shape in terms of the sizes in use, so that it follows when one of them is revised."""
        used = {self.length(axis): axis for spec in reversed(self.tensors()) for axis in spec.shape[::-1]}
        return tuple(used.get(length, length) for length in shape)

    def with_specs(self, *specs: Spec) -> Guess:
        return replace(self, specs={**self.specs, **{spec.name: spec for spec in specs}})

    def split(self, name: str, parts: Iterable[Spec]) -> Guess:
        """The guess with these specs in place of an input and of everything inside it."""
        new, specs = {part.name: part for part in parts}, dict[str, Spec]()
        for other, spec in self.specs.items():
            specs |= new if is_within(other, name) else {other: spec}
        return replace(self, specs=specs | new)

    def reshaped(self, spec: TensorSpec, shape: Shape) -> Guess:
        """An input that has a size of its own in place of a shared one keeps it."""
        own = {size_symbol(stem(axis)): axis for axis in spec.shape if _is_own(axis)}
        return self.with_specs(replace(spec, shape=tuple(own.get(axis, axis) for axis in shape)))

    def resized(self, symbol: sympy.Symbol, length: int, *, settle: bool = False) -> Guess:
        """The guess with another value for a size, in every input that has it."""
        sizes = {**self.sizes, symbol.name: length}
        if not settle:
            return replace(self, sizes=sizes)
        for free in {"T", "N", "E"} - self.settled - {symbol.name}:
            if sizes[free] == length == FIRST_SIZES[free]:
                sizes[free] //= 2  # Equal lengths would let a wrong shape pass.
        return replace(self, sizes=sizes, settled=self.settled | {symbol.name})

    def resized_alone(
        self, spec: TensorSpec, positions: Iterable[int], length: int, *, settle: bool
    ) -> Guess:
        """The guess with another length for these axes of one input."""
        positions = [position % len(spec.shape) for position in positions]
        symbol = size_symbol(f"{stem(spec.shape[positions[0]])}@{spec.name}{positions}")
        shape = tuple(symbol if position in positions else axis for position, axis in enumerate(spec.shape))
        return self.with_specs(replace(spec, shape=shape)).resized(symbol, length, settle=settle)

    def oddness(self, first: Guess) -> int:
        """How many signs there are that a model which accepts this guess does so by coincidence."""
        tensors = self.tensors()
        lengths = {axis: self.length(axis) for spec in tensors for axis in spec.shape}
        signs = 0
        for axis, length in lengths.items():
            if isinstance(axis, sympy.Symbol) and length != first.sizes.get(axis.name):
                is_shared = sum(other == length for other in lengths.values()) > 1
                signs += stem(axis) == "B" or (axis.name not in self.settled and (is_shared or length <= 2))
        for spec in tensors:
            if spec != first.specs.get(spec.name):
                stems = list(map(stem, spec.shape))
                signs += stems.count("B") > 1 or (len(stems) < 3 and not {"B", "N", "E"} & set(stems))
        return signs

    def _in_numbers(self, spec: Spec) -> Spec:
        if isinstance(spec, SizeSpec):
            return ValueSpec(spec.name, self.length(spec.size))
        if isinstance(spec, ValueSpec):
            return spec
        low, high = (None if end is None else evaluate(end, self.sizes) for end in (spec.low, spec.high))
        return replace(spec, shape=self.shape_of(spec), low=low, high=high)
