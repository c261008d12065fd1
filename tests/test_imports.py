"""The package keeps its layers, and each public name loads alone, when it is first used."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["core", "windows", "inference", "estimators", "training", "mixture", "selection"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_above_it(layer):
    for path in (ROOT / "jaxsysid" / layer).rglob("*.py"):
        package = ".".join(path.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                target = resolve_name("." * node.level + (node.module or ""), package)
                assert target.split(".")[1] in LAYERS[: LAYERS.index(layer) + 1], (path, target)


FIRST_USES = """
import importlib, sys, jaxsysid as sid
assert "jax" not in sys.modules

import jax, numpy as np
with jax.checking_leaks():
    assert np.isclose(jax.jit(lambda A: sid.spectral_radius(A))(np.eye(2) / 2), 0.5)
assert "jaxsysid.estimators" not in sys.modules

for name in sid.__all__:
    for module in [module for module in sys.modules if module.startswith("jaxsysid")]:
        del sys.modules[module]
    getattr(importlib.import_module("jaxsysid"), name)
"""


@pytest.mark.slow
def test_any_name_may_be_the_first_even_under_jit():
    subprocess.run([sys.executable, "-c", FIRST_USES], check=True, cwd=ROOT)
