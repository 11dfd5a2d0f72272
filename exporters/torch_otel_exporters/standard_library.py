"""Keeps our imports apart from the program's modules that have a standard module's name.

With a `resource.py` beside the script, a plain import would give us the user's module, or would
leave the standard one in `sys.modules`, where the program would then find it in place of its own.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


def folders() -> list[str]:
    """The entries of `sys.path` that hold the standard library."""
    library = os.path.dirname(os.__file__)
    archive = "python{}{}.zip".format(*sys.version_info)
    return [
        folder
        for folder in sys.path
        if isinstance(folder, str)
        and (folder == library or os.path.basename(folder) in ("lib-dynload", archive))
    ]


def _hidden_names() -> set[str]:
    """The standard modules for which an earlier folder on the path has a file or a package."""
    standard, names = folders(), set[str]()
    for folder in sys.path[: sys.path.index(standard[0])] if standard else ():
        folder = str(folder) or os.curdir
        if os.access(os.path.join(folder, os.curdir), os.R_OK):
            names.update(name.partition(".")[0] for name in os.listdir(folder))
    return {name for name in names & sys.stdlib_module_names if _is_the_programs(name, standard)}


def _is_the_programs(name: str, standard: list[str]) -> bool:
    found = None if name in sys.builtin_module_names else PathFinder.find_spec(name)
    return bool(found and found.origin and not _is_inside(found.origin, standard))


def _is_inside(file: str, standard: list[str]) -> bool:
    return file.startswith(tuple(folder + os.sep for folder in standard))


def _take_modules(names: set[str]) -> dict[str, object]:
    keys = [key for key in list(sys.modules) if key.partition(".")[0] in names] if names else []
    return {key: sys.modules.pop(key) for key in keys}


class preferred:
    """In this block, an import of a standard module's name gives the standard module.

    It changes nothing unless the program has such a module.
    """

    def __enter__(self) -> None:
        standard = folders()
        # One that Python loaded before the program's folder was on the path is the standard one.
        self._names = {
            name
            for name in _hidden_names()
            if name not in sys.modules
            or not _is_inside(getattr(sys.modules[name], "__file__", os.__file__), standard)
        }
        self._programs_modules = _take_modules(self._names)
        if self._names:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, folders()) if name in self._names else None

    def __exit__(self, *_: object) -> None:
        if self._names:
            sys.meta_path.remove(self)
            _take_modules(self._names)
            sys.modules.update(self._programs_modules)  # type: ignore[arg-type]
