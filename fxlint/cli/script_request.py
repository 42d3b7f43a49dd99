"""What `fxlint run` asks of the script's interpreter. This does not import torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxlint.config import Options
from fxlint.fixes.request import Fixing


@dataclass(frozen=True)
class ScriptRequest:
    name: str
    arguments: Sequence[str]
    is_module: bool
    options: Options
    layers: bool
    steps: int | None = None
    fixing: Fixing | None = None
