"""Imports point one way."""

import ast
import graphlib
import importlib.util

import pytest

from support.source import ROOT, module_name

MAY_IMPORT = {
    "pallas_kernels": set(),
    "jmemlayer": {"pallas_kernels"},
    "serving": {"jmemlayer"},
    "trainers": {"jmemlayer", "serving"},
    "cli": {"jmemlayer", "serving", "trainers"},
}
TRAINERS = ("reading", "model", "running", "live", "replay", "demo")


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


def test_no_modules_import_each_other():
    files = [file for folder in MAY_IMPORT for file in (ROOT / folder).rglob("[!_]*.py")]
    graph = {module_name(file): set(imports(file)) for file in files}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(files)


def test_every_package_is_installed():
    listed = (ROOT / "pyproject.toml").read_text()
    for marker in (file for folder in MAY_IMPORT for file in (ROOT / folder).rglob("__init__.py")):
        assert f'"{module_name(marker).removesuffix(".__init__")}",' in listed
