"""What the package's modules may take from each other and from PyTorch. `make lint` checks the layers."""

import ast
import graphlib

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "qdequant"
TORCH_INTERNALS = PACKAGE / "device" / "torch_internals.py"
NOT_TORCHS = {"_asdict", "_c_contiguous", "_fields", "_getframe", "_replace"}  # but Python's and CuPy's


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions and for type checking count, and so do those of a module's own package."""
    graph = pytest.importorskip("grimp").build_graph("qdequant", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # whose error names the circle
    assert order.index("qdequant.ptx.values") < order.index("qdequant.ptx") < order.index("qdequant.torch")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", None) or getattr(node, "attr", None)


def foreign_private_names(tree, ours):
    """The private names that a module imports or reads as attributes, but for `ours`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom | ast.alias):
            names.update((getattr(node, "module", None) or getattr(node, "name", "")).split("."))
    return {name for name in names if name.startswith("_") and not name.endswith("__")} - ours - NOT_TORCHS


def test_one_file_has_all_of_torchs_private_names():
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    trees = {path: ast.parse(source) for path, source in sources.items()}
    ours = {name for path, tree in trees.items() for name in (path.stem, *defined_names(tree))}
    found = {path: foreign_private_names(trees[path], ours) for path, source in sources.items() if "torch" in source}
    assert found.pop(TORCH_INTERNALS) >= {"_C", "_schema"}
    assert {path.name: names for path, names in found.items() if names} == {}
