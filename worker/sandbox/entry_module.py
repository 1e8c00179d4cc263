"""Imports a package's entry file, with the package's own modules before any installed ones."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.code_package import ENTRY_FILE

MODULE_NAME = ENTRY_FILE.removesuffix(".py")


class _PackageFinder:
    """Finds the package's directories of modules that have no `__init__.py`.

    Python prefers any installed package of that name, such as `models` or `datasets`, to these.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def find_spec(self, name: str, path: object, _target: object = None) -> ModuleSpec | None:
        if (
            path
            or name in sys.stdlib_module_names
            or not any(self._directory.glob(f"{name}/**/*.py"))
        ):
            return None
        return PathFinder.find_spec(name, [str(self._directory)])


def import_function(directory: Path, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] | None = getattr(_import_entry(directory), name, None)
    if not callable(function):
        raise Refusal.from_mismatch(
            f"{ENTRY_FILE} has no function {name}",
            expected="it at the top level of the file",
            fix="`motionboard starter` writes an example",
        )
    return function


@cache
def _import_entry(directory: Path) -> ModuleType:
    sys.path.insert(0, str(directory))
    sys.meta_path.insert(0, _PackageFinder(directory))
    return import_module(MODULE_NAME)
