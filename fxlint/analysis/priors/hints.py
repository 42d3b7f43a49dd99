"""What a program's use of its inputs says about them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from fxlint.capture.core.graph import info_of, type_of
from fxlint.domain.sizes import Size
from fxlint.ops.table import traits_of
from fxlint.ops.traits import Trait

_ROOTS = ("sqrt", "rsqrt")


@dataclass(frozen=True)
class Table:
    """An axis that an integer input indexes, and so bounds."""

    length: Size
    is_binding: bool = False
    """Whether torch raises unless every element of the tensor is in range."""
    negative_ok: bool = False
    ignored: int | None = None
    """A label outside the table that the program asked to have ignored."""
    is_vocabulary: bool = False


@dataclass
class Hints:
    tables: dict[fx.Node, list[Table]] = field(default_factory=dict)
    tested_for_nan: set[fx.Node] = field(default_factory=set)
    tested_for_inf: set[fx.Node] = field(default_factory=set)
    must_be_positive: set[fx.Node] = field(default_factory=set)
    """The values that the program divides by, or takes a log or root of, as they are or as a factor."""
    must_not_be_negative: set[fx.Node] = field(default_factory=set)
    """The values that go into a log or a root as a term or a factor."""
    markers: dict[fx.Node, set[int]] = field(default_factory=dict)
    """The integers that a value is tested to be equal to."""
    packed_lengths: set[fx.Node] = field(default_factory=set)
    logits: set[fx.Node] = field(default_factory=set)
    written: set[fx.Node] = field(default_factory=set)
    """The sources that the program updates."""
    thresholds: dict[fx.Node, list[float]] = field(default_factory=dict)
    """The numbers that a value is compared with."""


def find_hints(graph: fx.Graph) -> Hints:
    hints = Hints()
    binding: set[fx.Node] = set()

    def add(index: fx.Node, table: Table) -> None:
        if table not in (tables := hints.tables.setdefault(index, [])):
            tables.append(table)
        binding.update([index] * table.is_binding)

    for node in reversed(graph.nodes):
        if node.op != "call_function" or info_of(node).phase != "forward" or info_of(node).raised:
            continue
        info, traits = info_of(node), _traits(node)
        if info.name == "fxlint::branch" and not node.args[2]:
            # The other side need not use the index, and may be there for the values that do not fit.
            for tables in (hints.tables[each] for each in binding):
                tables[:] = [replace(table, is_binding=False) for table in tables]
            binding.clear()
        for index, table in _index_uses(node):
            add(index, table)
        first = node.args[0] if node.args else None
        if isinstance(first, fx.Node) and not info.decomposed_from:
            if Trait.EXPECTS_NAN in traits or (info.name in ("eq", "ne") and node.args[1] is first):
                hints.tested_for_nan.add(first)
            if Trait.COMPARISON in traits and isinstance(threshold := node.args[1], int | float):
                is_size = info_of(first).name == "abs"
                tested: Any = first.args[0] if is_size else first
                hints.thresholds.setdefault(tested, []).extend(
                    (threshold, -threshold) if is_size else (threshold,)
                )
            if info.name in ("eq", "ne") and type(marker := node.args[1]) is int:
                hints.markers.setdefault(first, set()).add(marker)
            if Trait.EXPECTS_INF in traits:
                hints.tested_for_inf.add(first)
            if Trait.TAKES_LOGITS in traits:
                hints.logits.add(first)
            if info.name == "_pack_padded_sequence":
                hints.packed_lengths.update(node.all_input_nodes[1:])
            hints.must_be_positive.update(_with_pole_at_zero(node))
            if node in hints.must_be_positive:
                hints.must_be_positive.update(_factors_of(node))
            if _needs_no_negative(node):
                hints.must_not_be_negative.add(first)
        if node in hints.must_not_be_negative:
            hints.must_not_be_negative.update(_keeping_their_sign(node))
        for source in _copied_from(node):
            if node in hints.markers and traits & {Trait.MOVEMENT, Trait.CAST}:
                hints.markers.setdefault(source, set()).update(hints.markers[node])
            for group in (hints.tested_for_nan, hints.tested_for_inf, hints.logits, hints.packed_lengths):
                if node in group:
                    group.add(source)
            is_exact_cast = Trait.CAST in traits and type_of(node)[0].holds(type_of(source)[0])
            for table in hints.tables.get(node, ()):
                keeps_all = Trait.VIEW in traits or is_exact_cast
                add(source, replace(table, is_binding=table.is_binding and keeps_all))
        if node in hints.tables and isinstance(first, fx.Node) and (divisor := _floor_divisor(node)):
            for table in hints.tables[node]:
                add(first, Table(table.length * divisor))
    return hints


def _traits(node: fx.Node) -> frozenset[Trait]:
    return traits_of(info_of(node).name, info_of(node).overload)


def _with_pole_at_zero(node: fx.Node) -> list[fx.Node]:
    name, traits = info_of(node).name, _traits(node)
    args: Any = node.args
    is_root = name == "reciprocal" or (name == "pow" and isinstance(args[1], int | float) and args[1] < 1)
    is_log = Trait.LOGARITHM in traits and name != "log1p"
    found = args[1:2] if Trait.DIVISION in traits else args[:1] if is_root or is_log or name in _ROOTS else ()
    return [each for each in found if isinstance(each, fx.Node)]


def _needs_no_negative(node: fx.Node) -> bool:
    name = info_of(node).name
    is_root = name == "pow" and isinstance(exponent := node.args[1], float) and not exponent.is_integer()
    return is_root or name in _ROOTS or Trait.LOGARITHM in _traits(node)


def _keeping_their_sign(node: fx.Node) -> list[fx.Node]:
    name, traits = info_of(node).name, _traits(node)
    is_linear = name == "add" or traits & {Trait.MOVEMENT, Trait.CAST, Trait.LINEAR}
    is_product = name in ("mul", "div") and node.args[0] is not node.args[1]
    return node.all_input_nodes if (is_linear or is_product) and Trait.CONTRACTION not in traits else []


def _factors_of(node: fx.Node) -> list[fx.Node]:
    """The arguments of which a 0 makes this very element 0."""
    name, traits = info_of(node).name, _traits(node)
    is_unguarded = name == "add" and node.args[1] == 0  # As with the default of `eps=0`.
    is_unary = (
        is_unguarded or traits & {Trait.MOVEMENT, Trait.CAST} or name in ("div", "pow") or name in _ROOTS
    )
    found = node.args[: 2 if name == "mul" else 1 if is_unary else 0]
    return [each for each in found if isinstance(each, fx.Node)]


def _floor_divisor(node: fx.Node) -> int | None:
    is_floored = info_of(node).name == "floor_divide" or node.kwargs.get("rounding_mode")
    return node.args[1] if is_floored and isinstance(node.args[1], int) and node.args[1] > 0 else None


def _copied_from(node: fx.Node) -> list[fx.Node]:
    """The arguments whose elements turn up in the result."""
    name, traits = info_of(node).name, _traits(node)
    args: Any = node.args
    if Trait.JOIN in traits:
        parts = args[0]
    elif name == "where":
        parts = args[1:]
    elif traits & {Trait.MOVEMENT, Trait.CAST, Trait.SELECTION} or name in ("getitem", "constant_pad_nd"):
        parts = args[:1]
    else:
        parts = args[:2] if name in ("slice_scatter", "select_scatter") else ()
    return [part for part in parts if isinstance(part, fx.Node)]


def _index_uses(node: fx.Node) -> Iterator[tuple[fx.Node, Table]]:
    name, traits = info_of(node).name, _traits(node)
    args: Any = node.args
    if name == "embedding":
        yield args[1], Table(type_of(args[0])[1][0], is_binding=True, is_vocabulary=True)
    elif name in ("_embedding_bag", "_embedding_bag_forward_only"):
        yield args[1], Table(type_of(args[0])[1][0])
        yield args[2], Table(type_of(args[1])[1][0])
    elif Trait.INDEXED_BY_AXIS in traits and type_of(args[0])[1]:
        has_elements = 0 not in type_of(node)[1]
        yield args[2], Table(type_of(args[0])[1][args[1]], has_elements, negative_ok=name == "index_fill")
    elif (
        traits & {Trait.GATHER, Trait.SCATTER}
        and Trait.INDEXED_BY_AXIS not in traits
        and all(each is None or type_of(each)[0].name in ("int64", "int32") for each in args[1])
    ):
        for length, index in zip(type_of(args[0])[1], args[1], strict=False):
            if index is not None:
                yield index, Table(length, is_binding=0 not in type_of(node)[1], negative_ok=True)
    elif name == "fxlint::one_hot" and isinstance(args[1], int):
        yield args[0], Table(args[1], is_binding=True)
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        shape = type_of(args[0])[1]
        yield args[1], Table(shape[min(1, len(shape) - 1)], ignored=None if args[4] == -100 else args[4])
    elif name == "bincount" and len(args) > 2 and isinstance(args[2], int) and args[2]:
        yield args[0], Table(args[2])
    elif Trait.COMPARISON in traits and name not in ("eq", "ne"):
        # In `arange(T) < lengths`, the lengths run from 0 to T.
        for positions, lengths in (args[:2], args[1::-1]):
            while isinstance(positions, fx.Node) and _traits(positions) & {Trait.VIEW, Trait.CAST}:
                positions = positions.args[0]
            if (
                isinstance(positions, fx.Node)
                and info_of(positions).name == "arange"
                and isinstance(lengths, fx.Node)
            ):
                yield lengths, Table(type_of(positions)[1][0] + 1)
