"""How the user's code uses a variable, which decides the fix that can work for it.

The source says where a value goes: into a loop's bounds, an index or a condition. The graph says
whether a line's operator really got it as a number beside a tensor. Anything else is `unknown`.
"""

import ast
import linecache
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch_otel_exporters import job_signals

from ..._torch.circumstances import is_torchs
from ..._torch.traced_graph import Operation, TracedGraph

# Of several uses, the first in this order is the one that rules other fixes out.
_USES = (
    "loop",
    "written into",
    "list index",
    "condition",
    "appended",
    "joined",
    "assigned",
    "as text",
    "size",
    "unknown",
    "passed on",
    "side effect",
    "worked out",
    "factor",
    "arithmetic",
    "counter",
)
SHOWN_AT_THEIR_LINE = set(_USES) - {
    "assigned",
    "size",
    "unknown",
    "passed on",
    "arithmetic",
    "counter",
}
_ARITHMETIC = {"add", "sub", "mul", "truediv", "div", "pow", "floordiv", "mod"}
_ARITHMETIC |= {f"i{name}" for name in _ARITHMETIC} | {"lt", "le", "gt", "ge", "eq", "ne"}
_TAKE_TENSORS_TOO = {
    "add_",
    "sub_",
    "mul_",
    "div_",
    "clamp",
    "clamp_",
    "lerp",
    "lerp_",
    *_ARITHMETIC,
}
_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.Compare)
_ON_PYTHON_NUMBERS = re.compile(r"math\.\w+|int|float|round|min|max|abs")
_SCALED = re.compile(r".+\.(?:add|sub|addcmul|addcdiv)_?")
_LOGGING = re.compile(r"print|.+\.(?:debug|info|warn|warning|log|add_scalar)")
_MAX_FUNCTIONS = 4


class Use(NamedTuple):
    kind: str
    expression: str = ""  # the index, the condition or the call, as the user wrote it
    file: str = ""
    line: int = 0
    operations: tuple[Operation, ...] = ()  # those of its statement that take a number
    is_direct: bool = False  # one of them takes the value as it is


def find_use(name: str, value: Any, graph: TracedGraph) -> Use:
    """`name` is the variable's last part: `slot` for `self.slot`."""
    codes = [
        code for code in graph.codes if _mentions(code, name) and not is_torchs(code.co_filename)
    ]
    uses = [
        use for code in codes[:_MAX_FUNCTIONS] for use in _Function(code, value, graph).uses(name)
    ]
    if len(codes) > _MAX_FUNCTIONS or not uses:
        uses.append(Use("unknown"))
    if any(use.kind == "assigned" for use in uses) and any(use.kind == "condition" for use in uses):
        uses = [use for use in uses if use.kind != "condition"]  # `if self.x is None: self.x = ...`
    computing = [use for use in uses if use.kind != "counter"]
    return min(uses, key=lambda use: _USES.index(use.kind))._replace(
        operations=tuple(operation for use in computing for operation in use.operations),
        is_direct=all(use.is_direct for use in computing),
    )


def _mentions(code: CodeType, name: str) -> bool:
    names = (*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars)
    return name in names or any(type(item) is str and item == name for item in code.co_consts)


def _parse(code: CodeType) -> ast.AST | None:
    """The function alone, since a model's whole file takes far longer to parse."""
    lines = linecache.getlines(code.co_filename)
    last = max((line for _, _, line in code.co_lines() if line), default=0)
    for end in range(last, last + 6):  # closing brackets may follow the last instruction's line
        text = "".join(lines[code.co_firstlineno - 1 : end])
        opening = "if 1:\n" if text[:1].isspace() else "\n"
        with job_signals.suppress(SyntaxError, ValueError):
            return ast.increment_lineno(ast.parse(opening + text), code.co_firstlineno - 2)
    return None


def _is_named(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and node.slice.value == name
    return getattr(node, "id", None) == name or getattr(node, "attr", None) == name


def _calls(node: ast.AST, names: re.Pattern[str]) -> bool:
    return isinstance(node, ast.Call) and bool(names.fullmatch(ast.unparse(node.func)))


class _Function:
    """One traced function's source, beside the operators that each of its lines gave."""

    def __init__(self, code: CodeType, value: Any, graph: TracedGraph) -> None:
        self._file, self._value, self._graph = code.co_filename, value, graph
        tree = _parse(code)
        nodes = list(ast.walk(tree)) if tree else []
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}

    def uses(self, name: str, depth: int = 0) -> Iterator[Use]:
        for node in [node for node in self._parents if _is_named(node, name)]:
            if depth and isinstance(getattr(node, "ctx", None), ast.Store):
                continue  # the assignment that led here
            if self._is_in_a_branch_not_taken(node):
                continue
            value, (top, parent) = node, self._whole_expression(node)
            while _calls(parent, _ON_PYTHON_NUMBERS):
                value, (top, parent) = parent, self._whole_expression(parent)
            kind, shown = self._side_effect(node) or self._classify(value, top, parent)
            target = parent.targets[0] if isinstance(parent, ast.Assign) else None
            found = [self._use(kind, shown, node)] if kind else []
            if kind == "unknown" and isinstance(target, ast.Name) and depth < 3:
                found = list(self.uses(target.id, depth + 1))  # a local that is worked out from it
            for use in found:
                is_worked_out = value is not node and use.kind == "arithmetic"
                if is_worked_out:
                    use = self._use("worked out", value, node)._replace(operations=use.operations)
                yield use._replace(is_direct=use.is_direct and not (depth or is_worked_out))

    def _is_in_a_branch_not_taken(self, node: ast.AST) -> bool:
        """Known only where the other branch put operators in the graph, and this one did not."""
        while (parent := self._parents.get(node)) is not None:
            if isinstance(parent, ast.If) and node is not parent.test:
                own, other = parent.body, parent.orelse
                own, other = (own, other) if node in own else (other, own)
                if self._gave_operators(other) and not self._gave_operators(own):
                    return True
            node = parent
        return False

    def _gave_operators(self, block: list[ast.stmt]) -> bool:
        lines = range(block[0].lineno, (block[-1].end_lineno or 0) + 1) if block else ()
        return any(self._graph.has_operators(self._file, line) for line in lines)

    def _use(self, kind: str, shown: ast.AST, node: ast.AST) -> Use:
        place = self._file, getattr(node, "lineno", 0)
        if type(self._value) not in (int, float):
            return Use(kind, ast.unparse(shown)[:120], *place)
        operations, parent = tuple(self._operations(node)), self._parents[node]
        meets_a_constant = isinstance(parent, _OPERATORS) and any(
            isinstance(other, ast.Constant) for other in ast.iter_child_nodes(parent)
        )
        # Any other number that an operator got may have been worked out from this one.
        written = (n.value for n in ast.walk(self._statement(node)) if isinstance(n, ast.Constant))
        taken = {number for operation in operations for number in operation.numbers}
        is_direct = taken - set(written) <= {self._value} <= taken and not meets_a_constant
        return Use(kind, ast.unparse(shown)[:120], *place, operations, is_direct)

    def _whole_expression(self, node: ast.AST) -> tuple[ast.AST, ast.AST]:
        """The largest expression that only passes the value on, and what holds that."""
        parent = self._parents[node]
        while self._passes_on(parent, node):
            node, parent = parent, self._parents[parent]
        return node, parent

    def _statement(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self._parents[node]
        return node

    def _side_effect(self, node: ast.AST) -> tuple[str, ast.AST] | None:
        """A statement that only logs the value, or files something in a dict under it."""
        statement = self._statement(node)
        if isinstance(statement, ast.Expr) and _calls(statement.value, _LOGGING):
            return "side effect", statement
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        is_key = isinstance(target, ast.Subscript) and node in ast.walk(target.slice)
        if is_key and not any(op.name == "setitem" for op in self._operations(node)):
            return "side effect", statement
        return None

    def _passes_on(self, parent: ast.AST, child: ast.AST) -> bool:
        if isinstance(parent, ast.Call):
            return getattr(parent.func, "id", "") in (
                "range",
                "enumerate",
                "zip",
                "reversed",
                "len",
            )
        if isinstance(parent, ast.Attribute):  # for `x.shape[0]` and `table.items()`
            return parent.attr in ("shape", "size", "items", "values")
        if isinstance(parent, ast.Subscript):
            return child is parent.value and getattr(child, "attr", "") == "shape"
        return isinstance(parent, (*_OPERATORS, ast.BoolOp, ast.Slice, ast.Tuple, ast.keyword))

    def _operations(self, node: Any) -> list[Operation]:
        lines = range(self._statement(node).lineno, node.end_lineno + 1)
        return [op for line in lines for op in self._graph.operations(self._file, line)]

    def _classify(self, node: ast.AST, top: ast.AST, parent: ast.AST) -> tuple[str | None, ast.AST]:
        if isinstance(parent, ast.Call) and top is parent.func and top is not node:
            top, parent = self._whole_expression(parent)  # `table.items()`, `x.size(0)`
        if getattr(parent, "iter", None) is top or (
            isinstance(parent, ast.While) and parent.test is top
        ):
            return "loop", top
        is_written = isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Store)
        if (
            is_written
            and top is not getattr(parent, "slice", None)
            and isinstance(self._value, dict)
        ):
            return "written into", parent
        if isinstance(parent, ast.FormattedValue):
            return "as text", top
        if getattr(parent, "test", None) is top:
            return "condition", top
        if isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                return None, node
            return "counter" if isinstance(parent, ast.AugAssign) else "assigned", node
        if isinstance(parent, ast.Attribute) and parent.attr in ("append", "extend"):
            return "appended", self._parents[parent]
        if isinstance(parent, ast.Call) and ast.unparse(parent.func) in (
            "torch.stack",
            "torch.cat",
        ):
            return "joined", parent
        if type(self._value) is str and isinstance(parent, ast.Subscript) and top is parent.slice:
            return "list index", parent
        if type(self._value) not in (int, float):
            return "unknown", top
        operations = self._operations(node)
        if (
            isinstance(top, ast.keyword)
            and top.arg in ("alpha", "value")
            and _calls(parent, _SCALED)
        ):
            return "factor", top
        if isinstance(parent, ast.Subscript) and top is parent.slice:
            of_tensor = any(op.name in ("getitem", "setitem") for op in operations)
            return "size" if of_tensor else "list index", parent
        return self._as_a_number(node, top, parent, operations), top

    def _as_a_number(
        self, node: ast.AST, top: ast.AST, parent: ast.AST, found: list[Operation]
    ) -> str:
        took_it = [op for op in found if self._value in op.numbers]
        is_operand = isinstance(self._parents[node], (*_OPERATORS, ast.AugAssign))
        is_argument = isinstance(parent, ast.Call)
        if (
            is_argument
            and type(self._value) is int
            and any(op.name not in _TAKE_TENSORS_TOO for op in found)
        ):
            return "size"
        if is_operand and any(op.name in _TAKE_TENSORS_TOO for op in found):
            return "arithmetic"
        if not (is_argument and top is node):
            return "unknown"
        takes_tensors = took_it and all(op.name in _TAKE_TENSORS_TOO for op in took_it)
        return "arithmetic" if takes_tensors else "passed on"
