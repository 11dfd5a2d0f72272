"""What a graph that Dynamo has just traced shows about how one variable is used."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from .circumstances import is_torchs
from .guard_text import TRACEBACK_LINE, Place, find_place


class Operand(NamedTuple):
    """A tensor that an operation takes."""

    dtype: str  # such as "float32"
    has_dimensions: bool


class Operation(NamedTuple):
    """A node of the graph that takes a tensor and a number."""

    name: str
    numbers: list[Any]  # a symbolic one has the value of this call, or else None
    operands: list[Operand]
    number_comes_first: bool


class TracedGraph:
    """Wraps Dynamo's output graph, once its guards are built. Everything is worked out on demand."""

    def __init__(self, graph: Any, stacks: Mapping[str, Any]) -> None:
        self._graph, self._stacks = graph, stacks

    @property
    def codes(self) -> list[CodeType]:
        """The frame's function, and those that were inlined."""
        return list({id(code): code for code in self._graph.tracing_context.traced_code}.values())

    def first_read(self, source: str) -> tuple[str, int] | None:
        """The line that made Dynamo look at the variable; failure texts often do not say."""
        guards = (guard for guard in self._graph.guards if guard.name == source)
        stack = next(filter(None, (g.user_stack for g in guards)), self._stacks.get(source)) or ()
        frames = [
            f for f in stack if not (is_torchs(f.filename) or f.filename.startswith("<frozen "))
        ]
        return (frames[-1].filename, frames[-1].lineno) if frames else None

    def _input(self, source: str) -> Any:
        for tracked in self._graph.tracked_fakes:
            name = tracked.source.name  # a method before 2.10
            if (name() if callable(name) else name) == source:
                return tracked.fake
        return None

    def leaves_unchanged(self, source: str) -> bool:
        """Whether the function is known not to write to this tensor, so that a copy will do."""
        fake = self._input(source)
        return hasattr(fake, "is_inference") and (fake.is_inference() or not fake._version)

    def pins_size(self, source: str, dimension: int) -> tuple[bool, Place | None]:
        """Whether a size that Dynamo made dynamic became a constant again, and on which line."""
        node = getattr(getattr(self._input(source), "shape", [0] * 64)[dimension], "node", None)
        if node is None or not node.expr.is_number:
            return False, None
        where = node.shape_env.replacements_slocs.get(node._expr)
        return True, find_place(f"# {where}") if where else None

    @functools.cached_property
    def _nodes(self) -> dict[tuple[str, int], list[Any]]:
        """By file and line, those of higher-order operators' bodies included."""
        import torch

        found = collections.defaultdict(list)
        module = self._graph.graph.owning_module
        inner = module.children() if module is not None else ()
        bodies = (body.graph for body in inner if isinstance(body, torch.fx.GraphModule))
        for node in (node for graph in (self._graph.graph, *bodies) for node in graph.nodes):
            trace = node.meta.get("stack_trace") or ""
            if place := TRACEBACK_LINE.match(trace, max(0, trace.rfind('File "'))):
                found[place[1], int(place[2])].append(node)
        return found

    def custom_operator_with_int(self, file: str, line: int) -> str | None:
        """An operator on this line that is not torch's, and whose schema has a plain `int`."""
        # Torch shortens the file's path in the text that this place comes from.
        places = (place for place in self._nodes if place[0].endswith(file) and place[1] == line)
        for node in (node for place in places for node in self._nodes[place]):
            schema = str(getattr(getattr(node.target, "default", node.target), "_schema", ""))
            if re.search(r"[( ]int\b.*->", schema) and not schema.startswith("aten::"):
                return schema.partition("(")[0]
        return None

    def has_operators(self, file: str, line: int) -> bool:
        return (file, line) in self._nodes

    def operations(self, file: str, line: int) -> Iterator[Operation]:
        import torch

        for node in self._nodes.get((file, line), ()):
            values: list[Any] = []
            torch.fx.node.map_aggregate((node.args, node.kwargs), values.append)
            values = [*map(_example, values)]
            has_tensor = any(isinstance(v, torch.Tensor) for v in (_example(node), *values))
            kinds = (int, float, torch.SymInt, torch.SymFloat)
            numbers = [_number(value) for value in values if isinstance(value, kinds)]
            if numbers and has_tensor:
                name = str(getattr(node.target, "__name__", node.target))
                operands = [_operand(value) for value in values if isinstance(value, torch.Tensor)]
                yield Operation(name, numbers, operands, isinstance(values[0], kinds))

    def input_dtypes(self) -> set[str]:
        """Of the program's tensors. Torch also makes a tensor of each float that it leaves dynamic."""
        tracked = (t for t in self._graph.tracked_fakes if hasattr(t.fake, "dtype"))
        own = (t for t in tracked if type(t.source).__name__ != "FloatTensorSource")
        return {_operand(t.fake).dtype for t in own}


def _operand(tensor: Any) -> Operand:
    return Operand(str(tensor.dtype).removeprefix("torch."), tensor.ndim > 0)


def _number(value: Any) -> Any:
    return value if type(value) in (int, float, bool) else value.node.hint


def _example(argument: Any) -> Any:
    import torch

    return argument.meta.get("example_value") if isinstance(argument, torch.fx.Node) else argument
