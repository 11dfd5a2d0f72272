"""Reads, times and re-runs the tree of guards that protects a cache entry."""

import collections
import functools
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from torch_otel_exporters import job_signals

from .guard_text import readable

_HOT_RUNS, _HOT_BUDGET = 15, 0.002
_DIAGNOSIS_BUDGET = 0.25
# These remember tensors between calls, and only a run of the whole tree resets them.
_RELATIONAL = ("ALIASING", "OVERLAPPING", "SYMBOLIC_SHAPE")
MISSING = object()
_STEP = re.compile(r"\.(\w+)|\['(\w+)'\]")


class Census(NamedTuple):
    """How many checks an entry has."""

    by_type: collections.Counter[str]
    by_source: collections.Counter[str]


class LeafFailure(NamedTuple):
    """One check of an entry that the new frame does not pass."""

    source: str
    text: str  # the guard's code, then a comment with the user's line
    tensor: tuple[str, bool] | None  # the dtype and requires_grad of a tensor that failed


def _is_size_only(failure: LeafFailure) -> bool:
    _, text, tensor = failure
    return tensor is not None and f"{tensor[0]}," in text and f"requires_grad={tensor[1]}" in text


def distance(failures: Sequence[LeafFailure]) -> tuple[int, int]:
    """How far an entry is from a match: its failures that are not about sizes, then its variables."""
    variables = {re.sub(r"\[[^\]]*\]", "", readable(failure.source)) for failure in failures}
    return sum(not _is_size_only(failure) for failure in failures), len(variables)


def age(compile_id: str | None) -> int:
    """A sort key that puts a function's newest compile first."""
    return -int(re.findall(r"\d+", f"0 {compile_id}")[-1])


@functools.cache
def _is_relational(kind: str) -> bool:
    return any(word in kind for word in _RELATIONAL)


@functools.lru_cache(maxsize=2048)
def _compiled(source: str) -> CodeType:
    """A function's next recompile asks for the same sources again."""
    return compile(source, "<guard source>", "eval")


def _children(manager: Any) -> list[Any]:
    children = list(manager.get_child_managers())
    if hasattr(manager, "get_key_value_managers"):
        pairs = manager.get_key_value_managers().values()
        children += [child for pair in pairs for child in pair if child is not None]
    return children


def take_census(root: Any) -> Census:
    census = Census(collections.Counter(), collections.Counter())
    pending = [root]
    while pending:
        manager = pending.pop()
        leaves = manager.get_leaf_guards()
        if leaves:
            census.by_source[manager.get_source()] += len(leaves)
            for leaf in leaves:
                census.by_type[type(leaf).__name__] += 1
        pending += _children(manager)
    for _ in root.get_epilogue_lambda_guards():
        census.by_type["SHAPE_ENV"] += 1
        census.by_source["symbolic shapes"] += 1
    return census


def hot_latency(root: Any, variables: Mapping[str, Any]) -> float | None:
    """Median seconds for one check, or None if the guards do not pass: failing is faster."""
    if not root.check(variables):
        return None
    times: list[float] = []
    while len(times) < _HOT_RUNS and (len(times) < 3 or sum(times) < _HOT_BUDGET):
        start = time.perf_counter()
        root.check(variables)
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


def has_match(code: CodeType, variables: Mapping[str, Any], failed: set[str | None]) -> bool:
    """Whether an entry matches now. Those in `failed` are known not to."""
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    entries = _debug_get_cache_entry_list(code)
    unseen = (entry for entry in entries if str(entry.compile_id) not in failed)
    return any(entry.guard_manager.check(variables) for entry in unseen)


class Diagnosis:
    """Finds every guard of an entry that a frame fails; torch stops at the first."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.checks = 0
        self.has_matching_entry = False  # one that arrived after the lookup had missed
        self._variables = variables
        self._scope: dict[str, Any] = {**variables, "L": variables}
        self._values: dict[str, Any] = {}
        self._deadline = time.monotonic() + _DIAGNOSIS_BUDGET

    def add_globals(self, names: Mapping[str, Any]) -> None:
        self._scope["G"] = names

    def value_of(self, source: str) -> Any:
        """What a guard's source, such as `L['self'].scale`, is now."""
        if source not in self._values:
            try:
                # Dynamo wrote this text, and evaluates it in the same way.
                self._values[source] = eval(_compiled(source), self._scope)
            except Exception:
                job_signals.reraise_if_from_handler()
                self._values[source] = MISSING
        return self._values[source]

    def failures(self, entries: Iterable[Any]) -> dict[str, list[LeafFailure]]:
        """By compile id. Only the closest entry's list is whole, and invalidated entries have none.

        A newer entry wins a tie, so an older one is left as soon as it cannot be closer.
        """
        by_id = {str(entry.compile_id): entry.guard_manager for entry in entries}
        found: dict[str, list[LeafFailure]] = {}
        closest = (math.inf, math.inf)
        for entry in sorted(by_id, key=age):
            wrapper, leaves = by_id[entry], []
            scope = getattr(wrapper, "global_scope", None)
            if scope is None or hasattr(wrapper, "invalidation_reason"):
                continue
            self._scope.update(wrapper.closure_vars or {}, G=scope["G"])
            for leaf in self._walk(wrapper.root):
                leaves.append(leaf)
                if found and distance(leaves) >= closest:
                    break
            if time.monotonic() >= self._deadline:
                break
            found[entry] = leaves
            closest = min(closest, distance(leaves) if leaves else (1, 1))
        return found

    def _walk(self, root: Any) -> Iterator[LeafFailure]:
        """Breadth first, since what changes is mostly near the top: an argument, or its size."""
        pending = collections.deque([(root, root.get_source(), self._variables)])
        while pending and time.monotonic() < self._deadline:
            manager, source, value = pending.popleft()
            is_dict = hasattr(manager, "get_key_value_managers")
            if value is MISSING or (is_dict and not isinstance(value, dict)):
                yield LeafFailure(source, "", None)
                continue
            failed = self._failed_leaves(manager, source, value)
            yield from failed
            # Deeper guards take a failed one for granted, and reading a defaultdict could add a key.
            if (failed and source != "L") or hasattr(type(value), "__missing__"):
                continue
            for child in _children(manager):
                if inner := child.get_source():
                    if inner not in self._values:
                        self._step_into(inner, source, value)
                    pending.append((child, inner, self.value_of(inner)))

    def _failed_leaves(self, manager: Any, source: str, value: Any) -> list[LeafFailure]:
        failed = []
        for leaf in manager.get_leaf_guards():
            kind = type(leaf).__name__
            if _is_relational(kind):
                continue
            self.checks += 1
            if not leaf(value):
                checks_a_tensor = "TENSOR_MATCH" in kind
                is_tensor = checks_a_tensor and isinstance(value, sys.modules["torch"].Tensor)
                tensor = (str(value.dtype), value.requires_grad) if is_tensor else None
                text = next(iter(leaf.verbose_code_parts()), "")
                failed.append(LeafFailure(source, text, tensor))
                if source != "L":  # The later checks are safe to run only if this one passes.
                    break
        return failed

    def _step_into(self, source: str, outer_source: str, outer: Any) -> None:
        """Most sources add one attribute or key to their parent's, which is far cheaper than eval."""
        if step := source.startswith(outer_source) and _STEP.fullmatch(source, len(outer_source)):
            try:
                self._values[source] = getattr(outer, step[1]) if step[1] else outer[step[2]]
            except Exception:
                job_signals.reraise_if_from_handler()
                self._values[source] = MISSING
