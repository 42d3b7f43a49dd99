"""Where a file lies in its project, which decides what it can import."""

from __future__ import annotations

import ast
from pathlib import Path

_PROJECT_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", ".git", "src")


def package_root(file: Path) -> Path:
    """The directory that holds the file's outermost package, or the file itself if it is in none."""
    directory = file.parent
    while directory.name.isidentifier() and (directory / "__init__.py").is_file():
        directory = directory.parent
    return directory


def project_directories(file: Path) -> list[Path]:
    """The directories from the file's own up to its project's, and the project's `src`."""
    parents = list(file.parents)
    for depth, directory in enumerate(parents):
        # A home or root directory with such a file holds much else that is not the project's.
        if directory == Path.home() or directory == directory.parent:
            break
        if any((directory / marker).exists() for marker in _PROJECT_MARKERS):
            return [*parents[: depth + 1], directory / "src"]
    return parents[:1]


def relative_reach(file: Path) -> int:
    """The most dots in any relative import of a file."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return 0  # The import will say what is wrong.
    return max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
