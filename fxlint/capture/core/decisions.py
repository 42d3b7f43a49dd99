"""What happens when Python looks at a tensor's value: a branch, a symbolic number, or an escape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fxlint.capture.core.budget import Loops
from fxlint.capture.core.graph import Branch, Escape, GraphBuilder, Recording, Source, info_of, type_of
from fxlint.capture.core.sites import SiteFinder, is_called_back_by_autograd
from fxlint.capture.core.symbols import Symbols
from fxlint.domain.dtypes import BOOL
from fxlint.finding import Unchecked
from fxlint.source.frames import outwards
from fxlint.source.sites import caller_of_torch, innermost_user_frame, is_internal
from fxlint.source.syntax import assigned_name, expression_at, raises_unless, short_text, spells_out_tensor
from fxlint.torch_compat.dispatch import running_autograd_node
from fxlint.torch_compat.patches import Assigned

_CONVERSIONS = {
    "__int__": "int()",
    "__float__": "float()",
    "__index__": "an index",
    "__complex__": "complex()",
}
TRUTH_TESTS = {"__bool__", "is_nonzero"}


class Decisions:
    """Records each read of a value by Python, and forces the outcomes of the first branches."""

    def __init__(
        self,
        recording: Recording,
        builder: GraphBuilder,
        symbols: Symbols,
        sites: SiteFinder,
        forced: Sequence[bool],
        symbolic: bool,
    ) -> None:
        self.symbolic = symbolic
        """Whether numbers and sizes that depend on data become symbols, or keep the example's values."""
        self.torch_call: str | None = None
        """The name of the torch function that the program is in."""
        self.has_exported = False
        """Once a whole tensor has escaped, a tensor built from Python data may be made of its values."""
        self.escaped_from: dict[int, dict[str, Any]] = {}
        """The globals of each module in which a number escaped."""
        self._recording, self._builder, self._symbols, self._sites = recording, builder, symbols, sites
        self.loops = Loops()
        self._forced = forced
        self._outcomes: dict[fx.Node, bool] = {}
        self._depth = 0

    def inside_torch(self) -> Assigned:
        """Questions about sizes are torch's own here, such as whether two shapes fit."""
        return Assigned(self, "_depth", self._depth + 1)

    def on_value(self, nodes: Sequence[fx.Node], value: Any, is_exact: bool = False) -> Any:
        """Python reads a tensor's one element, or the result of `torch.equal` on two tensors."""
        if not any(info_of(node).varies for node in nodes):
            return value
        if len(nodes) > 1:
            return self._branch(self._equality(nodes) if is_exact else self._unknown(nodes), value)
        if isinstance(value, bool) or self.torch_call in TRUTH_TESTS:
            return type(value)(self._branch(nodes[0], bool(value)))
        is_finite = isinstance(value, int | float) and value - value == 0
        # In a backward pass, a question about the number could not be told from one of torch's own.
        is_followed = self.symbolic and not (running_autograd_node() and is_called_back_by_autograd())
        if is_followed and is_finite and self.torch_call not in _CONVERSIONS:
            return self._symbols.item(nodes[0], value)
        self.escape(nodes[0], f"the value read by {_CONVERSIONS.get(self.torch_call or '', '.item()')}")
        return value

    def _equality(self, nodes: Sequence[fx.Node]) -> fx.Node:
        (dtype, shape), other = map(type_of, nodes)
        if (dtype, shape) != other:
            return self._unknown(nodes)
        return self._builder.call("all", (self._builder.call("eq", nodes, (BOOL, shape)),), (BOOL, ()))

    def _unknown(self, nodes: Sequence[fx.Node]) -> fx.Node:
        return self._builder.call("fxlint::unknown", nodes, (BOOL, ()))

    def source_of_literal(self, value: torch.Tensor) -> Source:
        """The source for a tensor that the program has just built from Python data."""
        location = self._sites.here().location if self.has_exported else None
        if not self.has_exported or spells_out_tensor(location):
            return Source("literal", "a literal", value)
        name = assigned_name(location) or short_text(expression_at(location)) or "a tensor"
        return Source("input", name, value, is_built_in_python=True)

    def copied_out(self, node: fx.Node) -> fx.Node:
        """A value that carried gradient, as Python holds it."""
        return self._builder.call(
            "clone", (node,), type_of(node), gradient_inputs=(node,), leaves_autograd=True
        )

    def on_assertion(self, condition: fx.Node) -> None:
        """An op that raises unless the condition holds."""
        self._builder.call("fxlint::branch", (condition, True, True), [])

    def on_symbol(self, expr: sympy.Basic, example: Any) -> Any:
        """Python, or torch, needs a plain value for a symbolic one."""
        if running_autograd_node() is not None and (size := _named_size_fixed_by(expr, example)) is not None:
            detail = f"the backward pass where {size} is not the example's"
            self._recording.unchecked.append(
                Unchecked.at(self._builder.context["site"].location, "op", detail)
            )
        if isinstance(example, bool) or not isinstance(expr, sympy.Expr):
            asker = None if self._depth or self.torch_call else caller_of_torch()
            if asker is None or is_internal(asker.file):
                return example
            self._builder.context = {"site": self._sites.here()}
            return self._branch(self._symbols.numbers.argument(expr), bool(example))
        if running_autograd_node() is not None:
            return example
        if not self._depth:
            self._builder.context = {"site": self._sites.here()}
        names = sorted(symbol.name for symbol in expr.free_symbols)
        what = "a number that depends on data" if any("#" in name for name in names) else f"the size {expr}"
        self.escape(self._symbols.numbers.argument(expr), what)
        return example

    def escape(self, node: fx.Node, what: str, *, always: bool = False) -> None:
        """Note that the program goes on with the example's value. That is harmless for a constant."""
        site = self._sites.here()
        self.loops.on_test(site)
        detail = f"{what} is fixed to the example's"
        if always:
            location = site.location
            self._recording.unchecked.append(Unchecked.at(location, "scalar", detail))
        else:
            self._recording.escapes.append(Escape(node, detail, site))
        for frame in outwards(innermost_user_frame()):
            self.escaped_from[id(frame.f_globals)] = frame.f_globals
            if frame.f_code.co_name != "__torch_function__":  # A mode or a subclass only hands the call on.
                break

    def _branch(self, condition: fx.Node, natural: bool) -> bool:
        site = self._builder.context["site"]
        if condition in self._outcomes:
            self.loops.on_test(site)
            return self._outcomes[condition]
        branches = self._recording.branches
        outcome = self._forced[len(branches)] if len(branches) < len(self._forced) else natural
        tested_at = caller_of_torch()
        if info_of(condition).is_made_up and len(branches) >= len(self._forced) and tested_at:
            outcome ^= raises_unless(tested_at, not outcome)  # A made-up value must not fail a check.
        is_check = tested_at is not None and raises_unless(tested_at, outcome)
        if not is_check:
            self.loops.on_test(site)
        by_torch = tested_at is not None and is_internal(tested_at.file)
        node = self._builder.call(
            "fxlint::branch", (condition, outcome, is_check), [], {"by_torch": by_torch}
        )
        branches.append(Branch(node, outcome, site, is_check))
        self._outcomes[condition] = outcome
        return outcome


def _named_size_fixed_by(expr: sympy.Basic, example: Any) -> sympy.Basic | None:
    """The size that torch goes on to use as a plain number, once it has this answer."""
    if any("#" in symbol.name for symbol in expr.free_symbols):
        return None
    if isinstance(expr, sympy.Eq):
        return expr.lhs if example and expr.rhs.is_Integer and expr.rhs > 1 else None
    return expr if isinstance(expr, sympy.Expr) else None
