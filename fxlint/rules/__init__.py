"""The rules: one file each, with its check, its messages and its documentation. None imports torch."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from fxlint.rules._rule import Rule

__all__ = ["Rule", "all_rules"]


@cache
def all_rules() -> Mapping[str, Rule]:
    """Every rule by name, in alphabetical order."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    rules: list[Rule] = [importlib.import_module(f"{__name__}.{name}").RULE for name in names]
    return {rule.name: rule for rule in sorted(rules, key=lambda rule: rule.name)}
