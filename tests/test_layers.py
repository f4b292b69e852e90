"""Imports point one way."""

import ast
from pathlib import Path

import cl_lightning

LAYERS = [
    {"__main__"},
    {"cli"},
    {"report", "inference"},
    {"runs"},
    {"monitoring"},
    {"callbacks"},
    {"clip", "vim"},
    {"frozen", "finetune"},
    {"heads"},
    {"encoders"},
    {"data"},
    {"tasks"},
    {"kernels"},
    {"__init__", "utils"},
]


def test_a_package_imports_only_those_below_it():
    root, depth = Path(cl_lightning.__file__).parent, {name: n for n, layer in enumerate(LAYERS) for name in layer}
    upward = set()
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cl_lightning"):
                for other in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    upward |= {(path.name, other)} if other != own and depth[other] <= depth[own] else set()
    assert not upward
