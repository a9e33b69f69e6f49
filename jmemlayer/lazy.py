"""Names that a package imports on first use."""

import ast
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any


def exports(package: str) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__all__`, `__getattr__` and `__dir__`.

    The names are those that it shows to type checkers, as `from module import name as name`.
    """
    nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[package])))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    modules = {each.name: str(n.module) for n in imports for each in n.names if each.asname}
    namespace = vars(sys.modules[package])

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(modules[name]), name)
        return namespace[name]

    return sorted(modules), load, lambda: sorted({*namespace, *modules})
