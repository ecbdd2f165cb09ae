"""Imports point down."""

import ast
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
