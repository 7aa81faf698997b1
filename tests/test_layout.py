"""Imports run one way, and the reference covers the public names."""

import ast
import builtins
import doctest
import graphlib
import inspect
import re
import subprocess
import symtable
import sys
from pathlib import Path

import pytest

import dropreg

PACKAGE = Path(__file__).parents[1] / "dropreg"
ALLOWED = {
    "core": set(),
    "data": {"core"},
    "models": {"core"},
    "routes": {"core", "models"},
    "penalty": {"core", "models", "routes"},
    "substitutes": {"core", "models", "routes"},
    "networks": {"core"},
    "training": {"core", "models", "routes", "networks"},
    "claims": {"core", "data", "models", "penalty", "networks", "training"},
    "studies": {"core", "data", "penalty", "networks", "training"},
    "cli": {"claims", "studies"},
}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


FILES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports(module):
    """The package's modules that it imports, at the top or inside a function."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


@pytest.mark.parametrize("folder", sorted(p.parent.name for p in PACKAGE.glob("*/__init__.py")))
def test_a_folder_imports_only_from_those_below_it(folder):
    used = set().union(*(imports(name) for name in FILES if name.startswith(f"dropreg.{folder}")))
    # The top level loads everything lazily, so only the command line may go through it.
    folders = {name.partition(".")[2].partition(".")[0] for name in used}
    assert folders - {folder} <= ALLOWED[folder] | ({""} if folder == "cli" else set())


def test_no_files_import_each_other():
    order = graphlib.TopologicalSorter({name: imports(name) for name in FILES}).static_order()
    assert set(order) == FILES.keys()


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (dropreg, dropreg.penalty, dropreg.claims, dropreg.substitutes)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


def test_every_public_name_is_in_the_reference():
    page = (PACKAGE.parent / "docs/reference.rst").read_text(encoding="utf-8")
    assert {name.removeprefix("dropreg.") for name in PUBLIC} <= set(page.split())


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_a_public_function_describes_its_arguments_and_result_and_has_an_example(name):
    text = inspect.getdoc(PUBLIC[name])
    arguments = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    listed = re.findall(r"\w+", " ".join(re.findall(r"(?m)^    ([\w*][\w*, ]*):", arguments)))
    assert sorted(listed) == sorted(inspect.signature(PUBLIC[name]).parameters)
    assert "\nReturns:\n" in text
    assert "\nExample:\n    >>> " in text
    # Doctests can see their module's names, but a reader who copies one cannot.
    table = symtable.symtable(doctest.script_from_examples(text), name, "exec")
    used = {symbol.get_name() for symbol in table.get_symbols() if not symbol.is_local()}
    assert used <= set(dir(builtins))


def test_help_loads_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "dropreg", "--help"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "argparse" in loaded
    assert not re.search(r"\b(jax|numpy|pandas|matplotlib|sklearn)\b", loaded)
