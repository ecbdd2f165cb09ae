"""Imports point down, and public names have docstrings."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import rewardsteer

LAYERS = [
    {"__version__", "errors"},
    {"core"},
    {"engine", "tokenization", "data"},
    {"backends"},
    {"rewards", "view"},
    {"search"},
    {"methods"},
    {"request"},
    {"steerer"},
    {"config"},
    {"batch", "server"},
    {"bench", "doctor", "evaluation", "training"},
    {"cli"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
ROOT = Path(rewardsteer.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_down_and_methods_know_no_torch():
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for package, *inside in imports(path) if own not in ("__init__", "__main__") else ():
            assert package != "rewardsteer" or inside[0] == own or DEPTH[inside[0]] < DEPTH[own], path
            if own in ("core", "search", "methods"):
                assert not {package, *inside[:1]} & {"torch", "transformers", "engine"}, path


def test_no_files_import_each_other_in_a_circle():
    modules = {path.relative_to(ROOT.parent).with_suffix("").parts: path for path in ROOT.rglob("*.py")}
    needs = {
        name: {found for parts in imports(path) for found in (tuple(parts), tuple(parts[:-1])) if found in modules}
        for name, path in modules.items()
    }
    assert len(list(TopologicalSorter(needs).static_order())) == len(modules)


def test_every_public_class_and_function_says_what_it_is():
    definitions = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    bare = [
        f"{path.relative_to(ROOT)}: {node.name}"
        for path in ROOT.rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, definitions) and not node.name.startswith("_") and not ast.get_docstring(node)
    ]
    assert bare == []
