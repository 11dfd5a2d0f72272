"""What a line of the user's code calls.

A function that is written in C has no frame, so the source is all that can name it. Only the names
of functions are taken from it.
"""

import ast
import builtins
import contextlib
import enum
import functools
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

_LARGEST_FILE = 512 << 10
_HOST_LIBRARIES = {"numpy", "scipy", "pandas", "sklearn", "PIL", "cv2", "matplotlib", "yaml"}
_FROM_A_LIST = re.compile(r"torch\.(as_tensor|tensor|\w*Tensor)")  # these go through Python objects
_TOO_QUICK_TO_NAME = {"len", "range", "enumerate", "zip", "isinstance", "super", "iter", "getattr"}
_MAY_READ_A_TENSOR = {
    "float",
    "int",
    "bool",
    "print",
    "str",
    "format",
    "repr",
    "round",
    "min",
    "max",
}
_METHODS_OF_BUILTINS = {name for kind in (str, list, dict, set) for name in dir(kind)}
_METHODS_OF_BUILTINS -= {"add", "sort"}  # these can take long on a tensor too


class Work(enum.IntEnum):
    """What kind of work a line is known to do. Of several calls on a line, the last kind counts."""

    PYTHON = 0
    PYTHON_OR_WAIT = 1  # it may read a tensor, and so wait for a device
    UNKNOWN = 2
    TENSORS = 3


class Line(NamedTuple):
    calls: str
    work: Work


_UNKNOWN = Line("", Work.UNKNOWN)


def is_host_package(package: str) -> bool:
    """Whether it is the standard library, or a library that works only on the host."""
    return package in sys.stdlib_module_names or package in _HOST_LIBRARIES


def _dotted(node: ast.expr) -> list[str]:
    """It begins with an empty name if it is an attribute of something that has no name."""
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


def _imported_names(tree: ast.AST) -> dict[str, str]:
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                names[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    return names


def _call(node: ast.Call, imported: dict[str, str]) -> Line | None:
    """None for a function of the user's own, which has its own frame while it runs."""
    first, *rest = _dotted(node.func)
    if first in imported:
        name = ".".join([imported[first], *rest])
        package = name.partition(".")[0]
        if package == "torch":
            return Line(name, Work.PYTHON_OR_WAIT if _FROM_A_LIST.fullmatch(name) else Work.TENSORS)
        return Line(name, Work.PYTHON if is_host_package(package) else Work.UNKNOWN)
    if rest:
        return Line(
            f".{rest[-1]}", Work.PYTHON if rest[-1] in _METHODS_OF_BUILTINS else Work.UNKNOWN
        )
    if hasattr(builtins, first) and first not in _TOO_QUICK_TO_NAME:
        return Line(first, Work.PYTHON_OR_WAIT if first in _MAY_READ_A_TENSOR else Work.PYTHON)
    return None


def _parts(node: ast.AST, loops: int, imported: dict[str, str]) -> Iterator[tuple[int, Line]]:
    """`loops` reaches 2 where the code plainly goes through elements one by one."""
    if isinstance(node, ast.Call) and (call := _call(node, imported)):
        for number in {node.lineno, node.func.end_lineno or node.lineno}:
            yield number, call
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        yield node.lineno, _UNKNOWN
    elif isinstance(node, ast.stmt) and loops >= 2:
        yield node.lineno, Line("", Work.PYTHON_OR_WAIT)
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        calls = (_call(inner, imported) for inner in ast.walk(node) if isinstance(inner, ast.Call))
        loops = int(
            all(call.work < Work.UNKNOWN for call in calls if call) and node.name != "forward"
        )
    inner_loops = loops + _goes_through_elements(node)
    for child in ast.iter_child_nodes(node):
        yield from _parts(child, inner_loops, imported)


def _goes_through_elements(node: ast.AST) -> bool:
    """The loops over epochs and batches do not count, and those are the ones that call `backward`."""
    return isinstance(node, (ast.For, ast.While)) and not any(
        isinstance(inner, ast.Attribute) and inner.attr in ("backward", "step")
        for inner in ast.walk(node)
    )


@functools.lru_cache(maxsize=128)
def _lines_of(file: str) -> dict[int, Line]:
    found: dict[int, list[Line]] = {}
    with (
        contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # about the user's code, which Python has given already
        if os.path.isfile(file) and os.path.getsize(file) <= _LARGEST_FILE:
            with open(file, "rb") as source:
                tree = ast.parse(source.read())
            for number, part in _parts(tree, 0, _imported_names(tree)):
                found.setdefault(number, []).append(part)
    return {number: _together(parts) for number, parts in found.items()}


def _together(parts: list[Line]) -> Line:
    """A function of a module says more than a method of something unknown."""
    names = list(dict.fromkeys(part.calls for part in parts if part.calls))
    names = [name for name in names if "." in name.strip(".")] or names
    return Line(" or ".join(names[:3]), max(part.work for part in parts))


def line_at(file: str, number: int) -> Line:
    return _lines_of(file).get(number, _UNKNOWN)
