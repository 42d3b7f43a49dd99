"""What the analysis of one path found, for the rules to read."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from fxlint.analysis.gradient_flow import GradientFlow
from fxlint.analysis.values import Event, Fact, Value
from fxlint.config import Options
from fxlint.finding import Unchecked

if TYPE_CHECKING:
    from torch import fx

    from fxlint.capture.graph import Recording


@dataclass
class Analysis:
    recording: Recording
    options: Options
    values: list[Value] = field(default_factory=list)
    by_node: dict[fx.Node, Value] = field(default_factory=dict)
    on_entry: dict[fx.Node, Fact] = field(default_factory=dict)
    """The facts on the sources before any branch narrowed them."""
    events: list[Event] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    decided: set[fx.Node] = field(default_factory=set)
    """The branches whose other side is proven unreachable."""
    assumed: list[Value] = field(default_factory=list)
    proven_safe: int = 0

    @cached_property
    def gradient_flow(self) -> GradientFlow:
        return GradientFlow(self.recording, self.by_node)
