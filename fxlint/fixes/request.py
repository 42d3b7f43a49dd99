"""What a worker is told about repairs. This does not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field

from fxlint.source.overlay import Texts


@dataclass(frozen=True)
class Fixing:
    is_asked_for: bool
    """False if repairs are only tried because the report's format has room for them."""
    texts: Texts = field(default_factory=dict)
    """The files as the earlier rounds have left them."""
    edited: Texts = field(default_factory=dict)
    """If given, the worker only says whether this further edit holds for its target."""
