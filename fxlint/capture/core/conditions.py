"""Values that leave for Python during a run: path conditions, and numbers that come back as constants."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.formulas import Formulas
from fxlint.capture.core.graph import Branch, Escape, Source, info_of, type_of
from fxlint.capture.core.recorder import Recorder
from fxlint.domain.dtypes import BOOL, FLOAT64, INT64
from fxlint.source.sites import Site
from fxlint.source.syntax import raises_unless
from fxlint.source.uses import is_size_read, is_size_tested, is_tested, spells_number

UNKNOWN = "a value made outside any graph"


class Conditions:
    """Records reads of values in a run that cannot be given symbols: a live one, or dynamo's."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._read: set[tuple[type, Any]] = set()
        self._sizes: set[fx.Node] = set()
        self._formulas = Formulas(in_scripts=recorder.is_live)

    def branch(self, condition: fx.Node, outcome: bool, site: Site, *, is_check: bool | None = None) -> None:
        if not info_of(condition).varies:
            return
        if is_check is None:
            is_check = site.location is not None and raises_unless(site.location, outcome)
        builder = self._recorder.builder
        builder.context = {"site": site}
        node = builder.call("fxlint::branch", (condition, outcome, is_check), [])
        self._recorder.recording.branches.append(Branch(node, outcome, site, is_check))

    def number_read(self, node: fx.Node, value: Any, site: Site) -> None:
        """The program has taken the number out of a tensor. Later graphs were traced for that number."""
        if info_of(node).varies:
            self._escape(node, value, "the number read from this tensor", site, is_tested(site.stack))
            if type(value) in (int, float) and math.isfinite(value):
                self._recorder.builder.context = {"site": site}
                self._formulas.add_number(site.location, self._recorder.symbols.item(node, value))

    def sizes_made(self, tensor: torch.Tensor, site: Site) -> None:
        """An op has returned a tensor whose size depends on data. Later graphs were traced for that size."""
        symbols = self._recorder.symbols
        for size in filter(symbols.is_symbolic, tensor.shape):
            self._formulas.add_size(site.location, size)
            node = symbols.argument(size)
            if isinstance(node, fx.Node) and node not in self._sizes and is_size_read(site.stack):
                self._sizes.add(node)
                what = "the size of this result, where Python code reads it,"
                self._escape(node, symbols.plain(size), what, site, is_size_tested(site.stack))

    def operand(self, value: Any, site: Site) -> Any:
        """An operand of arithmetic, made symbolic again if it is a constant that came from a tensor."""
        if type(value) not in (int, float):
            return value
        for formula in self._formulas.operands_at(site.location):
            if self._recorder.symbols.plain(formula) == value:
                return formula
        return self.unknown_number(value) if self.was_read(value, site) else value

    def was_read(self, value: Any, site: Site) -> bool:
        """Whether a constant in a later step may be one of the numbers that the program has read."""
        return (
            type(value) in (int, float)
            and (type(value), value) in self._read
            and not spells_number(site.location, value)
        )

    def unknown_number(self, example: int | float) -> Any:
        """Python may have tested or changed the number on its way, so not even its origin says anything."""
        dtype = FLOAT64 if isinstance(example, float) else INT64
        self._recorder.enter_op()
        node = self._recorder.builder.source(Source("unknown", UNKNOWN), (dtype, ()))
        return self._recorder.symbols.item(node, example)

    def _escape(self, node: fx.Node, value: Any, what: str, site: Site, is_in_test: bool) -> None:
        self._recorder.recording.escapes.append(Escape(node, f"{what} is fixed to the example's", site))
        self._read.update({(type(value), value), (float, value)})
        if is_in_test and not isinstance(value, complex):
            # Dynamo settles the test without a trace. Nearly always, it is one against 0.
            builder = self._recorder.builder
            builder.context = {"site": site}
            comparison = "gt" if value > 0 else "lt" if value < 0 else "eq"
            self.branch(
                builder.call(comparison, (node, 0), (BOOL, type_of(node)[1])), True, site, is_check=False
            )
