"""Numbers and sizes that a live program reads from tensors. Its source shows how it uses them."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from torch import fx

from fxlint.capture.core.conditions import Conditions
from fxlint.capture.core.graph import info_of
from fxlint.source.sites import Site
from fxlint.source.syntax import assigned_name, function_around, nodes_on_line, tree_of
from fxlint.source.uses import is_size_tested, tests_in


class Reads(Conditions):
    def number_read(self, node: fx.Node, value: Any, site: Site) -> None:
        if is_only_shown(site):
            return
        super().number_read(node, value, site)
        if info_of(node).varies and _is_tested_at_top_level(site):
            self._escape(node, value, "the number read from this tensor", site, True)

    def note_sizes(self, sizes: Sequence[Any], site: Site) -> None:
        """The expression at this site has given a tensor of these sizes."""
        for size in filter(self._recorder.symbols.is_symbolic, sizes):
            self._formulas.add_size(site.location, size)

    def sizes_read(self, sizes: Sequence[Any], site: Site) -> None:
        symbols = self._recorder.symbols
        self._recorder.builder.context = {"site": site}
        for size in () if is_only_shown(site) else filter(symbols.is_symbolic, sizes):
            if isinstance(node := symbols.argument(size), fx.Node):
                is_tested = is_size_tested(site.stack) or _is_tested_at_top_level(site)
                self._escape(node, symbols.plain(size), "the size read from this tensor", site, is_tested)


def is_only_shown(site: Site) -> bool:
    """Whether the statement at a site is a `print`, so that what it reads cannot come back."""
    nodes = nodes_on_line(site.location.file, site.location.line) if site.location else []
    statements = [node for node in nodes if isinstance(node, ast.stmt)]
    call = statements[-1].value if statements and isinstance(statements[-1], ast.Expr) else None
    is_print = isinstance(call, ast.Call) and getattr(call.func, "id", None) == "print"
    return is_print and len({node.lineno for node in statements}) == len(statements)


def _is_tested_at_top_level(site: Site) -> bool:
    """Whether what a script reads outside any function goes into a test, at once or by a variable."""
    location = site.location
    if location is None or function_around(location) is not None:
        return False
    here, name = nodes_on_line(location.file, location.line), assigned_name(location)
    return any(
        test in here or (name and any(getattr(node, "id", None) == name for node in ast.walk(test)))
        for test in tests_in(tree_of(location.file))
    )
