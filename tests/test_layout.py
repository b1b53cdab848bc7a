"""The import graph is acyclic and respects the package layers."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from testkit.servers import REPO_ROOT

MODULE_PATHS = {
    ".".join(path.relative_to(REPO_ROOT).with_suffix("").parts): path
    for package in ("app", "models", "testkit", "benchmarks", "tests")
    for path in (REPO_ROOT / package).rglob("*.py")
}
# Imports the modules that its arguments name, and prints the name of every loaded module.
IMPORT_SCRIPT = """
import importlib, sys
for module in sys.argv[1:]:
    importlib.import_module(module)
print(*sys.modules)
"""


def find_project_imports(module):
    """Return the project modules that `module` imports, even in a function or for type checking."""
    names = set()
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names & MODULE_PATHS.keys()


IMPORTS_BY_MODULE = {module: find_project_imports(module) for module in MODULE_PATHS}


@pytest.mark.parametrize("depth", [1, 2, None], ids=["packages", "subpackages", "modules"])
def test_import_graph_is_acyclic(depth):
    def truncate_name(module):
        return ".".join(module.split(".")[:depth])

    graph = {truncate_name(module): set() for module in MODULE_PATHS}
    for module, imports in IMPORTS_BY_MODULE.items():
        node = truncate_name(module)
        graph[node] |= {*map(truncate_name, imports)} - {node}
    assert sorted(TopologicalSorter(graph).static_order()) == sorted(graph)


@pytest.mark.parametrize(
    ("package", "allowed_packages"),
    [
        ("models", {"models"}),
        ("app", {"app", "models"}),
        ("benchmarks", {"app", "models", "testkit", "benchmarks"}),
    ],
)
def test_package_imports_only_allowed_packages(package, allowed_packages):
    imported_packages = {
        imported_module.partition(".")[0]
        for module, imports in IMPORTS_BY_MODULE.items()
        if module.startswith(f"{package}.")
        for imported_module in imports
    }
    assert imported_packages <= allowed_packages


def test_telemetry_imports_neither_torch_nor_pipeline():
    telemetry_modules = {
        module.removesuffix(".__init__")
        for module in MODULE_PATHS
        if module.startswith("app.telemetry.")
    }
    # A new interpreter is required, because conftest.py has imported torch in this one.
    command = [sys.executable, "-c", IMPORT_SCRIPT, *sorted(telemetry_modules)]
    loaded_modules = set(subprocess.check_output(command, cwd=REPO_ROOT, text=True).split())
    assert "app.telemetry.metrics" in loaded_modules
    assert "torch" not in loaded_modules
    assert "app.pipeline" not in loaded_modules
