"""Where a sweep found a target, and which other targets need the same imports."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from fxlint.targets.address import package_root
from fxlint.targets.discovery.definitions import Definition


@dataclass(frozen=True)
class Group:
    """An outermost package, or the loose files of one directory."""

    directory: Path
    is_package: bool
    scratch: Path = field(compare=False)
    """The run's own directory, the only one to which its targets may write."""

    @staticmethod
    def of(file: Path, scratch: Path) -> Group:
        root = package_root(file)
        if root == file.parent:
            return Group(root, False, scratch)
        return Group(root / file.relative_to(root).parts[0], True, scratch)


@dataclass(frozen=True)
class Swept:
    file: Path
    group: Group
    is_named: bool
    """Whether the user named this very file."""
    definition: Definition | None
    """None for a target that the settings name."""
