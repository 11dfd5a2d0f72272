"""What a graph that Dynamo has just traced shows about how one variable is used."""

import functools
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from torch_otel_exporters import job_signals

from .circumstances import is_torchs
from .guard_text import TRACEBACK_LINE, Place, find_place, readable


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

    def __init__(self, graph: Any, stacks: Mapping[str, Any], written: frozenset[str]) -> None:
        self._graph, self._stacks, self.written = graph, stacks, written

    @property
    def codes(self) -> list[CodeType]:
        """The frame's function, and those that were inlined."""
        return list(self._graph.tracing_context.traced_code)

    @functools.cached_property
    def _guard_stacks(self) -> dict[str, Any]:
        stacks: dict[str, Any] = {}
        for guard in self._graph.guards:
            stacks[guard.name] = (
                stacks.get(guard.name) or guard.user_stack or self._stacks.get(guard.name)
            )
        return stacks

    def guards(self, source: str) -> bool:
        return source in self._guard_stacks

    def first_use(self, source: str) -> Place | None:
        """For a tensor, the line of its first operator. For anything else, the one that read it."""
        if getattr(fake := self._input(source), "ndim", 0):  # a float is tracked as a tensor too
            inputs = (node for node in self._graph.graph.nodes if node.op == "placeholder")
            users = next((node.users for node in inputs if _example(node) is fake), ())
            frames = [TRACEBACK_LINE.findall(user.meta.get("stack_trace") or "") for user in users]
            places = [(file, int(line)) for file, line, _ in next(filter(None, frames), [])]
        else:
            places = [
                (frame.filename, frame.lineno) for frame in self._guard_stacks.get(source) or ()
            ]
        places = [
            place
            for place in places
            if not (is_torchs(place[0]) or place[0].startswith("<frozen "))
        ]
        return Place(*places[-1], None) if places else None

    @functools.cached_property
    def _inputs(self) -> dict[str, Any]:
        return {_name(tracked.source): tracked.fake for tracked in self._graph.tracked_fakes}

    def _input(self, source: str) -> Any:
        return self._inputs.get(source)

    @functools.cached_property
    def free_sizes(self) -> frozenset[tuple[str, int]]:
        """The sources and dimensions of the symbolic sizes on which no guard depends."""
        environment = self._graph.shape_env
        if not environment.var_to_range:
            return frozenset()
        guarded = {symbol for guard in environment.guards for symbol in guard.expr.free_symbols}
        sizes = (
            (source, dimension, size.node.expr)
            for source, fake in self._inputs.items()
            for dimension, size in enumerate(getattr(fake, "shape", ()))
            if hasattr(size, "node")
        )
        return frozenset(
            (source, at) for source, at, size in sizes if size.is_Symbol and size not in guarded
        )

    def leaves_unchanged(self, source: str) -> bool:
        """Whether the function is known not to write to this tensor, so that a copy will do."""
        fake = self._input(source)
        return hasattr(fake, "is_inference") and (fake.is_inference() or not fake._version)

    def pins(self, source: str, dimension: int | None) -> tuple[bool, Place | None]:
        """Whether a size or a number that Dynamo made dynamic became a constant again, and on which line."""
        fake = self._input(source)
        sizes = getattr(fake, "shape", ())
        number = fake if dimension is None or dimension >= len(sizes) else sizes[dimension]
        node = getattr(number, "node", None)
        if node is None or not node.expr.is_number:
            return False, None
        where = node.shape_env.replacements_slocs.get(node._expr)
        return True, self.with_whole_path(find_place(f"# {where}") if where else None)

    def with_whole_path(self, place: Place | None) -> Place | None:
        """Torch shortens a file's path in the text of a guard on sizes."""
        files = (
            code.co_filename
            for code in self.codes
            if place and code.co_filename.endswith(place.file)
        )
        return place and place._replace(file=next(files, place.file))

    def indexes_a_tensor(self, place: Place) -> bool:
        return any(
            getattr(node.target, "__name__", "") in ("getitem", "setitem")
            for node in self._nodes_at(place)
        )

    def nodes(self) -> Iterator[Any]:
        """Every node, including those in the bodies of higher-order operators."""
        import torch

        module = self._graph.graph.owning_module
        inner = module.children() if module is not None else ()
        bodies = (body.graph for body in inner if isinstance(body, torch.fx.GraphModule))
        return (node for graph in (self._graph.graph, *bodies) for node in graph.nodes)

    def _nodes_at(self, place: Place | None) -> Iterator[Any]:
        """The nodes that were traced on this line, or every node if no place is given."""
        ending = place and f'File "{place.file}", line {place.line},'
        for node in self.nodes():
            trace = node.meta.get("stack_trace") or ""
            if not ending or trace.startswith(ending, trace.rfind('File "')):
                yield node

    def custom_operator_with_int(self, place: Place) -> str:
        """An operator on this line that is not torch's, and whose schema has a plain `int`."""
        for node in self._nodes_at(place):
            schema = str(getattr(getattr(node.target, "default", node.target), "_schema", ""))
            if re.search(r"[( ]int\b.*->", schema) and not schema.startswith("aten::"):
                return schema.partition("(")[0]
        return ""

    def operations(self, place: Place | None) -> Iterator[Operation]:
        import torch

        kinds = (int, float, bool, torch.SymInt, torch.SymFloat)
        for node in self._nodes_at(place):
            values: list[Any] = []
            torch.fx.node.map_aggregate((node.args, node.kwargs), values.append)
            values = [*map(_example, values)]
            numbers = [_number(value) for value in values if type(value) in kinds]
            if numbers and any(isinstance(v, torch.Tensor) for v in (_example(node), *values)):
                name = str(getattr(node.target, "__name__", node.target))
                operands = [_operand(value) for value in values if isinstance(value, torch.Tensor)]
                yield Operation(name, numbers, operands, isinstance(values[0], kinds))

    def input_dtypes(self) -> set[str]:
        """Of the program's tensors. Torch also makes a tensor of each float that it leaves dynamic."""
        tracked = (t for t in self._graph.tracked_fakes if hasattr(t.fake, "dtype"))
        own = (t for t in tracked if type(t.source).__name__ != "FloatTensorSource")
        return {_operand(t.fake).dtype for t in own}


def written_by(effects: Any) -> frozenset[str]:
    """The attributes, globals and containers that a traced function changes, as the user writes them."""
    found = set()
    for variable in effects.id_to_variable.values():
        if not (variable.source and effects.is_modified(variable)):
            continue
        with job_signals.suppress(NotImplementedError):  # an object that it made has no name
            name = readable(_name(variable.source))
            attributes = effects.store_attr_mutations.get(variable, ())
            found |= {name, *(f"{name}.{attribute}" for attribute in attributes)}
    return frozenset(found)


def _name(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)  # a method before 2.10


def _operand(tensor: Any) -> Operand:
    return Operand(str(tensor.dtype).removeprefix("torch."), tensor.ndim > 0)


def _number(value: Any) -> Any:
    return value if type(value) in (int, float, bool) else value.node.hint


def _example(argument: Any) -> Any:
    import torch

    return argument.meta.get("example_value") if isinstance(argument, torch.fx.Node) else argument
