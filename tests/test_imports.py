"""What `lint-imports` cannot say of the package's imports."""

import ast
from pathlib import Path

import grimp
import networkx as nx

import fxlint


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under `TYPE_CHECKING` count."""
    imports = grimp.build_graph("fxlint", cache_dir=None)
    graph = nx.DiGraph({each: imports.find_modules_directly_imported_by(each) for each in imports.modules})
    assert [sorted(each) for each in nx.strongly_connected_components(graph) if len(each) > 1] == []


def test_no_module_imports_a_private_name_of_another():
    private = [
        f"{file.name}: {node.module}.{each.name}"
        for file in Path(fxlint.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("fxlint")
        for each in node.names
        if each.name.startswith("_") and not each.name.endswith("__")
    ]
    assert private == []
