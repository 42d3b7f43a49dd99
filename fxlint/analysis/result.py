"""What the analysis of one path found, for the rules to read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from fxlint.analysis.gradient_flow import GradientFlow
from fxlint.analysis.ir import Alarm, Fact, Value
from fxlint.config import Options
from fxlint.finding import Unchecked

if TYPE_CHECKING:
    from torch import fx

    from fxlint.analysis.context import Context
    from fxlint.capture.core.graph import Escape, Recording


@dataclass
class Analysis:
    recording: Recording
    options: Options
    context: Context | None = None
    """What the interpreter knew at the end."""
    values: list[Value] = field(default_factory=list)
    by_node: dict[fx.Node, Value] = field(default_factory=dict)
    on_entry: dict[fx.Node, Fact] = field(default_factory=dict)
    """The facts on the sources before any branch narrowed them."""
    alarms: list[Alarm] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    decided: set[fx.Node] = field(default_factory=set)
    """The branches whose other side is proven unreachable."""
    assumed: list[Value] = field(default_factory=list)
    spoilt_sources: list[Value] = field(default_factory=list)
    """The inputs, weights and buffers that hold a NaN or inf which the program does not expect."""
    excludes_nan: set[fx.Node] = field(default_factory=set)
    """The branches whose outcome shows that some fault's NaN is not there."""
    safe: list[Value] = field(default_factory=list)
    """The risky ops that are free of every hazard."""
    size_now: Callable[[Value], float | None] = field(default=lambda _: None)
    """The largest magnitude that a value has on the example, if that can be run."""

    @property
    def live_escapes(self) -> list[Escape]:
        """The escapes of values that are no constants."""
        return [
            escape
            for escape in self.recording.escapes
            if (value := self.by_node.get(escape.node))
            and (escape.node.meta["fxlint"].is_made_up or not value.fact.is_constant)
        ]

    @property
    def proven_safe(self) -> int:
        """How many risky ops are proven safe. None after an escape counts, since it may use that value."""
        if any(gap.kind == "scalar" for gap in self.recording.unchecked):
            return 0
        end = min((self.by_node[each.node].index for each in self.live_escapes), default=len(self.values))
        return sum(value.index <= end for value in self.safe)

    @cached_property
    def is_only_path(self) -> bool:
        return all(each.is_check or each.node in self.decided for each in self.recording.branches)

    @cached_property
    def gradient_flow(self) -> GradientFlow:
        return GradientFlow(self.recording, self.by_node)
