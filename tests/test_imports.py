"""Imports point one way."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys

import pytest

from jmemlayer import trainers
from support.source import ROOT, module_name, source_files

MAY_IMPORT = {
    "pallas_kernels": set(),
    "jmemlayer": {"pallas_kernels"},
    "serving": {"jmemlayer"},
    "trainers": {"jmemlayer", "serving"},
    "cli": {"jmemlayer", "serving", "trainers"},
}
TRAINERS = ("data", "online", "replay", "ranker", "demo")


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = module_name(file).rpartition(".")[0]
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


def folder_of(module):
    top, _, rest = module.partition(".")
    below = rest.partition(".")[0]
    return None if top != "jmemlayer" else below if below in MAY_IMPORT else "jmemlayer"


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    for file in (ROOT / folder).rglob("*.py"):
        used = {folder_of(module) for module in imports(file)} - {None, folder}
        assert used <= MAY_IMPORT[folder], file


@pytest.mark.parametrize("index", range(len(TRAINERS) - 1), ids=TRAINERS.__getitem__)
def test_a_package_of_the_trainers_imports_no_later_one(index):
    later = tuple(f"jmemlayer.trainers.{name}." for name in TRAINERS[index + 1 :])
    files = list((ROOT / "trainers" / TRAINERS[index]).glob("*.py"))
    assert files and not [m for file in files for m in imports(file) if m.startswith(later)]


def test_a_room_of_serving_imports_only_those_before_it():
    rooms = [("encoding", "id_rules"), ("artifacts",), ("streaming",), ("server",)]
    rooms.append(("inspection", "saved_model", "__init__"))
    ranks = {name: rank for rank, names in enumerate(rooms) for name in names}
    for file in (ROOT / "serving").rglob("*.py"):
        own = ranks[file.relative_to(ROOT / "serving").parts[0].removesuffix(".py")]
        used = {m.split(".")[2] for m in imports(file) if m.startswith("jmemlayer.serving.")}
        assert all(ranks[name] <= own for name in used), file


def test_a_room_of_the_core_imports_only_those_before_it():
    rooms = "jax_internals lazy kernels table storage layers linen deltas __init__"
    ranks = {name: rank for rank, name in enumerate(rooms.split())}
    for file in (ROOT / "jmemlayer").rglob("*.py"):
        own = file.relative_to(ROOT / "jmemlayer").parts[0].removesuffix(".py")
        used = {m.split(".")[1] for m in imports(file) if folder_of(m) == "jmemlayer" and "." in m}
        # A name that is no room comes from the package itself, which imports them all.
        assert all(ranks.get(name, len(ranks)) <= ranks[own] for name in used), file


def test_only_one_room_relies_on_jaxs_private_behaviour():
    private = r"jax\._src|jax\.interpreters|jax\.extend\.mlir|find_top_trace|"
    private += r"(?<!self)\._trace\b|Primitive\b"
    files = [file for folder in MAY_IMPORT for file in (ROOT / folder).rglob("*.py")]
    found = {file.parent for file in files if re.search(private, file.read_text())}
    assert found == {ROOT / "jmemlayer" / "jax_internals"}


def test_the_core_has_one_class_of_each_name():
    files = list((ROOT / "jmemlayer").rglob("*.py"))
    names = [name for file in files for name in re.findall(r"(?m)^class (\w+)", file.read_text())]
    assert all(names.count(name) <= 1 for name in ("Batch", "History", "Metrics", "Request"))


@pytest.mark.slow
def test_the_core_loads_no_reader_server_or_tensorflow():
    code = """
import sys, jmemlayer as jml
from jmemlayer import deltas, linen
[getattr(package, name) for package in (jml, deltas) for name in package.__all__]
jml.value_and_grad(lambda layer: layer(jml.int64([1])).sum())(jml.HashEmbedding(8, 1))
print(*sys.modules)
"""
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"grain", "duckdb", "tensorflow", "starlette", "uvicorn", "httptools"}
    assert "flax" in loaded.stdout.split() and not heavy & set(loaded.stdout.split())


def test_no_modules_import_each_other():
    files = [file for folder in MAY_IMPORT for file in (ROOT / folder).rglob("[!_]*.py")]
    graph = {module_name(file): set(imports(file)) for file in files}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(files)


def test_every_package_is_installed():
    listed = (ROOT / "pyproject.toml").read_text()
    for marker in (file for folder in MAY_IMPORT for file in (ROOT / folder).rglob("__init__.py")):
        assert f'"{module_name(marker).removesuffix(".__init__")}",' in listed


def test_the_reference_ranker_uses_the_public_interface_and_is_used_only_as_the_default():
    ranker = "jmemlayer.trainers.ranker"
    public = {
        "jmemlayer",
        "jmemlayer.trainers",
        *(f"jmemlayer.trainers.{n}" for n in trainers.__all__),
    }
    for file in (ROOT / "trainers/ranker").glob("*.py"):
        ours = {m for m in imports(file) if m.startswith("jmemlayer") and not m.startswith(ranker)}
        assert ours <= public, file
    users = {
        module_name(f) for f in source_files() if any(m.startswith(ranker) for m in imports(f))
    }
    assert {name for name in users if not name.startswith(ranker)} == {"jmemlayer.trainers.train"}
