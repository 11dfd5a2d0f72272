"""One root compile: what is learnt about it while it runs, and its span."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ... import schema
from ..._torch import compile_settings, guard_text, literals, skips
from ..._torch.frames import FrameInfo, split_resume_name
from ..._torch.guard_tree import LeafFailure
from ..._torch.settings import DEFAULT_RECOMPILE_LIMIT
from ...compilation import CacheLookup, Compilation, GraphBreak
from ...core.tracing.folds import Folds
from ...core.tracing.span import Span
from . import break_remedies, cause_text, compile_events, cuda_graphs, remedies, source_names
from .cause import Aspect, Cause
from .explanation import Explanation
from .names import FunctionNames
from .root_causes import Comparison

Fields = Mapping[str, Any]
FileAndLine = tuple[str | None, int | None]

LOGGED_REASONS = "logged_reasons"  # a log's reader adds these to torch's summary of a recompile
_COUNTS = {
    "guard_count": schema.GUARD_COUNT,
    "shape_env_guard_count": schema.SHAPE_GUARD_COUNT,
    "graph_op_count": schema.OP_COUNT,
    "graph_node_count": schema.NODE_COUNT,
    "graph_input_count": schema.INPUT_COUNT,
    "cache_size": schema.CACHE_SIZE,
}
# Each with its name today, and in logs from before 2025.
_TIMES = {
    schema.DYNAMO_TIME: ("dynamo_cumulative_compile_time", "entire_frame_compile_time"),
    schema.AOT_TIME: ("aot_autograd_cumulative_compile_time", "backend_compile_time"),
    schema.INDUCTOR_TIME: ("inductor_cumulative_compile_time", "inductor_compile_time"),
    schema.CODEGEN_TIME: ("inductor_code_gen_cumulative_compile_time", "code_gen_time"),
    schema.KERNEL_WAIT_TIME: ("triton_compile_time",),
    schema.RESTART_TIME: ("dynamo_time_before_restart",),
    schema.GUARDS_COLD: ("guard_latency",),
}
# A compile that failed has no times in torch's summary, so its phases give them.
_TIMES_OF_PHASES = {
    "backend_compile": schema.AOT_TIME,
    "OutputGraph.call_user_compiler": schema.AOT_TIME,
    "inductor_compile": schema.INDUCTOR_TIME,
    "compile_fx_inner": schema.INDUCTOR_TIME,
}
_LIMIT = re.compile(r"RecompileLimit|CacheLimit|Dynamo (?:recompile|cache) limit exceeded")
_TOP_SOURCES = 8
_SKIPS = {
    skips.DISPATCH_MODE: ("it was called under a dispatch mode", remedies.UNDER_A_MODE),
    skips.NO_TENSORS: ("its first call had no tensor", remedies.WITHOUT_TENSORS),
}


class Failure(NamedTuple):
    """The exception that ended a compile."""

    type: str
    message: str
    gives_up: bool  # Dynamo leaves the frame to run eagerly, unless it must compile

    @classmethod
    def from_metrics(cls, fields: Fields) -> Failure | None:
        if not fields.get("fail_type"):
            return None
        kind = str(fields["fail_type"]).rstrip("'>").rpartition(".")[2].rpartition("'")[2]
        gives_up = bool(re.search(r"Unsupported|Skip|LimitExceeded", kind))
        return cls(kind, str(fields.get("fail_reason") or ""), gives_up)


def valid_id(value: Any) -> str | None:
    return None if value in (None, "None", "") else str(value)


class CompileSpan:
    """Collects the frame, metrics, cause, graph breaks and cache lookups as torch reveals them."""

    def __init__(
        self,
        span: Span,
        kind: str | None,
        compile_id: str | None,
        reported: set[FileAndLine],
        names: FunctionNames,
    ) -> None:
        """`kind` is None for a timed phase that is no compile."""
        self.span, self.kind, self.id = span, kind, compile_id
        self.frame: FrameInfo | None = None
        self._names = names
        self.metrics: Fields = {}
        self.explanation: Explanation | None = None
        self.earlier_causes: Sequence[Cause] = ()  # of this frame's last traced recompile
        self.limit_elsewhere = 0  # the recompile limit that was set last, if by another thread
        self.skipped_for: str | None = None
        self.breaks: dict[FileAndLine, GraphBreak] = {}
        # A break in an inlined function comes again in the compile of each frame around it.
        self.reported_places = reported
        self.new_breaks = 0
        self.caches: list[CacheLookup] = []
        self.graph_keys: list[str] = []
        self.attempts = 0
        self._phase_seconds: dict[str, float] = collections.defaultdict(float)
        self.failed_phase: str | None = None
        self.folds = Folds("other steps")
        self._capture_values = span.tracer.capture_values
        self._capture_text = span.tracer.capture_text

    def _shown(self, cause: Cause) -> Cause:
        if not self._capture_values:
            return cause_text.without_values(cause)
        if self._capture_text:
            return cause_text.with_text(cause)
        return cause_text.without_text(
            cause, lambda word: source_names.is_name(word, self.frame, cause.place)
        )

    def _message(self, text: str) -> str:
        """One of torch's, which may quote the values that it traced."""
        return text if self._capture_text else literals.hide_in_message(text)

    def phase_began(self, name: str) -> None:
        self.attempts += name.startswith("compile_attempt_")

    def phase_ended(self, name: str, failed: bool, seconds: float) -> None:
        if name in _TIMES_OF_PHASES:
            self._phase_seconds[name] += seconds
        if name != "gc":  # it runs, and succeeds, while a failure is on its way out
            self.failed_phase = (self.failed_phase or name) if failed else None

    def set_frame(self, frame: FrameInfo) -> None:
        self.frame = frame = self._names.label(frame)
        self.span.update_name(f"{schema.COMPILE} {frame.function}")
        self.span.set_attributes(frame_attributes(frame))

    def add_metrics(self, fields: Fields) -> None:
        if fields.get("is_runtime"):
            return
        self.metrics, self.kind = fields, self.kind or "other"
        self.id = self.id or valid_id(fields.get("compile_id"))
        if self.frame is None and fields.get("co_name"):
            name, resumes_at = split_resume_name(str(fields["co_name"]))
            file, line = fields.get("co_filename"), fields.get("co_firstlineno")
            self.set_frame(FrameInfo(name, file, line, resumes_at))  # type: ignore[arg-type]
        if reasons := fields.get(LOGGED_REASONS):
            self.add_reasons(reasons, self.span.start_time)
        attributes = {key: fields.get(name) for name, key in _COUNTS.items()}
        for key, names in _TIMES.items():
            found = (compile_events.seconds(fields, name) for name in names)
            attributes[key] = next((seconds for seconds in found if seconds), None)
        if skipped := fields.get("cudagraph_skip_reason"):
            attributes |= cuda_graphs.skip_attributes(str(skipped))
        self.span.set_attributes({**attributes, **self.span.attributes})

    def add_reasons(
        self,
        reasons: Sequence[str],
        time: int,
        failures: Mapping[str, Sequence[LeafFailure]] | None = None,
        comparison: Comparison | None = None,
    ) -> None:
        self.explanation = Explanation(reasons, self._shown, failures or {}, comparison)
        self.show_explanation()
        if others := self.explanation.others:
            lines = [
                f"{other.entry}: {other.kind}: {cause_text.describe(other)}" for other in others
            ]
            self.span.add_event(schema.GUARD_FAILURES, {schema.FAILURE_REASONS: lines}, time)

    def show_explanation(self) -> None:
        if self.explanation:
            self.span.remove_attributes(schema.FIX, schema.CAUSE_SOURCE, schema.CAUSE_LOCATION)
            self.span.set_attributes(self.explanation.attributes())

    def add_graph_break(self, message: str, file: str | None, line: int | None, time: int) -> None:
        if (file, line) in self.breaks:
            return
        found, explanation = compile_events.parse_graph_break(self._message(message), file, line)
        if not self._capture_values:
            found = dataclasses.replace(
                found, type=guard_text.without_literals(found.type), hint=None
            )
        self.breaks[file, line] = found
        if file and (file, line) in self.reported_places:
            return
        self.new_breaks += 1
        self.reported_places.add((file, line))
        subject, remedy = break_remedies.of_a_break(message, file)
        attributes = {
            **remedies.as_attributes(remedy),
            schema.FIX: remedy and remedies.say([remedy]),
            schema.BREAK_SUBJECT: subject,
            schema.BREAK_TYPE: found.type,
            schema.BREAK_HINT: found.hint,
            schema.BREAK_EXPLANATION: explanation,
            schema.FILE: file,
            schema.LINE: line,
        }
        self.span.add_event(schema.GRAPH_BREAK, attributes, time)

    def add_instant(self, name: str, time: int, fields: Fields) -> None:
        if name == "automatic_dynamic":
            attributes = {
                schema.DYNAMIC_VARIABLE: self._name(guard_text.readable(str(fields.get("name")))),
                schema.DYNAMIC_DIMENSION: str(fields.get("dim_changed")),
                schema.DYNAMIC_OLD: fields.get("cached"),
                schema.DYNAMIC_NEW: fields.get("new"),
            }
            # A model with many inputs must leave room for its cache and graph-break events.
            if sum(event.name == schema.DYNAMIC for event in self.span.events) < 32:
                self.span.add_event(schema.DYNAMIC, attributes, time)
        elif lookup := compile_events.parse_cache_event(name, fields):
            if not self._capture_values:
                lookup = dataclasses.replace(lookup, bypass_reason=None)
            elif reason := lookup.bypass_reason:
                lookup = dataclasses.replace(lookup, bypass_reason=self._message(reason))
            self.caches.append(lookup)
            key_parts = compile_events.key_parts(fields.get("components") or ())
            attributes = {
                schema.CACHE_NAME: lookup.cache,
                schema.CACHE_RESULT: lookup.result,
                schema.CACHE_KEY: lookup.key,
                schema.CACHE_SAVED: lookup.seconds_saved,
                schema.CACHE_TAKEN: compile_events.seconds(fields, "time_taken"),
                schema.CACHE_BYPASS: lookup.bypass_reason,
                schema.CACHE_BYPASS_SETTING: self._bypass_setting(lookup),
                schema.CACHE_PARTS: key_parts or None,
            }
            self.span.add_event(schema.CACHE, attributes, time)

    def skip_for_good(self, reason: str) -> None:
        self.skipped_for = reason
        self.span.set_attribute(schema.FIX, _SKIPS[reason][1])

    def _bypass_setting(self, lookup: CacheLookup) -> str | None:
        is_live = self.frame and self.frame.circumstances
        return compile_settings.bypass_setting() if is_live and lookup.result == "bypass" else None

    def _explain_limit(self) -> None:
        limit = (self.frame and self.frame.limit) or 0
        elsewhere = self.limit_elsewhere if 0 < limit < self.limit_elsewhere else 0
        self.span.set_attribute(schema.LIMIT_ELSEWHERE, elsewhere or None)
        if self.explanation:
            self.explanation.at_the_limit(
                self.earlier_causes, limit or DEFAULT_RECOMPILE_LIMIT, elsewhere
            )
            self.show_explanation()

    def describe_guards(self, by_type: Mapping[str, int], by_source: Mapping[str, int]) -> Fields:
        owners: collections.Counter[str] = collections.Counter()
        on_modules = 0
        for source, count in by_source.items():
            owners[self._name(guard_text.owner(source))] += count
            on_modules += count * guard_text.is_on_module(source)
        return {
            schema.GUARDS_COUNT: sum(by_type.values()),
            schema.GUARDS_BY_TYPE: [
                f"{k}={n}" for k, n in collections.Counter(by_type).most_common()
            ],
            schema.GUARDS_BY_SOURCE: [f"{k}={n}" for k, n in owners.most_common(_TOP_SOURCES)],
            schema.GUARDS_ON_MODULES: on_modules,
        }

    def _name(self, variable: str) -> str:
        return self._shown(Cause(Aspect.OTHER, variable)).variable or ""

    def _outcome(self, failure: Failure | None) -> tuple[str, bool]:
        """The outcome, and whether it is an error."""
        if self.skipped_for or (
            self.kind == "cuda_graph" and schema.GRAPH_SKIP in self.span.attributes
        ):
            return "skipped", False
        if failure is None:
            skipped = self.kind == "forward" and self.metrics.get("co_name") is not None
            has_no_graph = self.metrics.get("graph_op_count") is None
            return "skipped" if skipped and has_no_graph else "compiled", False
        if _LIMIT.search(f"{failure.type} {failure.message[:200]}"):
            return "limit_reached", not failure.gives_up
        return ("skipped", False) if failure.gives_up and self._may_fall_back else ("failed", True)

    @property
    def _may_fall_back(self) -> bool:
        """Whether Dynamo is allowed to run the frame eagerly if it cannot compile it."""
        return self.kind == "forward" and not (self.frame and self.frame.must_compile)

    def finish(self, end: int, failure: Failure | None, after_warmup: bool) -> Compilation:
        """Set every attribute that is still missing. The caller ends the span."""
        span, frame, metrics = self.span, self.frame, self.metrics
        failure = failure or Failure.from_metrics(metrics)
        outcome, is_error = self._outcome(failure)
        if self.explanation is None and self.kind == "forward" and _is_recompile(self.id, metrics):
            self.add_reasons([str(metrics.get("recompile_reason") or "")], span.start_time)
        if outcome == "limit_reached":
            self._explain_limit()
        if self.explanation:
            self.explanation.release()
            for fields in self.explanation.events():
                span.add_event(schema.CAUSE_EVENT, fields, span.start_time)
        if failure and failure.gives_up and outcome != "limit_reached" and not self.breaks:
            # Under fullgraph a break arrives only as the failure.
            place = metrics.get("fail_user_frame_filename"), metrics.get("fail_user_frame_lineno")
            self.add_graph_break(failure.message, *place, end)
        if not self.breaks and not self.attempts:
            # Old logs and torch's summaries keep a break only as a reason for a restart.
            for reason in sorted(map(str, metrics.get("restart_reasons") or ()))[:1]:
                self.add_graph_break(reason, None, None, end)
        found_nothing = outcome == "skipped" and not (self.breaks or self.skipped_for)
        if found_nothing and frame and frame.is_outermost and not skips.call_has_tensors():
            self.skip_for_good(skips.NO_TENSORS)
        headroom = None
        if frame and frame.entries_left is not None and self.kind == "forward":
            headroom = max(0, frame.entries_left - (outcome == "compiled"))
        dynamo_skipped = outcome == "skipped" and self.kind != "cuda_graph"
        attributes = {
            schema.COMPILE_ID: self.id,
            schema.KIND: self.kind,
            schema.CAUSE_LOCATION: self._cause_location(),
            schema.OUTCOME: outcome,
            schema.RECOMPILE: self.explanation is not None,
            schema.AFTER_WARMUP: after_warmup,
            schema.HEADROOM: headroom,
            schema.LIMIT: frame.limit if frame and headroom is not None else None,
            schema.RESTARTS: max(0, self.attempts - 1) or None,
            schema.FX_KEYS: self.graph_keys or None,
            schema.BREAK_PLACES: [f"{file}:{line}" for file, line in self.breaks] or None,
            schema.SKIP_REASON: self._skip_reason() if dynamo_skipped else None,
        }
        for name, key in _TIMES_OF_PHASES.items():
            if not span.attributes.get(key):
                span.set_attribute(key, self._phase_seconds.get(name))
        if failure and is_error:
            span.fail(failure.type, self._message(failure.message))
            suppresses = self._may_fall_back and bool(metrics.get("config_suppress_errors"))
            attributes[schema.SUPPRESSED] = suppresses and outcome == "failed"
            attributes[schema.FAILED_STEP] = self.failed_phase
        span.set_attributes(attributes)
        if schema.UNFINISHED in span.attributes:  # a log that ends here does not say how it went
            span.remove_attributes(schema.OUTCOME)
        if not span.name.startswith(schema.COMPILE):
            span.update_name(schema.COMPILE)
        return Compilation(
            id=self.id,
            kind=self.kind or "other",
            outcome=outcome,
            function=frame.function if frame else None,
            file=frame.file if frame else None,
            line=frame.line if frame else None,
            start_time_ns=span.start_time,
            seconds=(end - span.start_time) / 1e9,
            recompile=self.explanation is not None,
            after_warmup=after_warmup,
            cause=span.attributes.get(schema.CAUSE),
            cause_detail=span.attributes.get(schema.CAUSE_DETAIL),
            fix=span.attributes.get(schema.FIX),
            headroom=headroom,
            guard_count=metrics.get("guard_count"),
            error_type=failure.type if failure and is_error else None,
            graph_breaks=tuple(self.breaks.values()),
            caches=tuple(self.caches),
        )

    def _cause_location(self) -> str | None:
        """Without a line that uses the variable, the user's call. A log has only the function's line."""
        known: str | None = self.span.attributes.get(schema.CAUSE_LOCATION)
        if known or not (self.explanation and self.frame):
            return known
        return self.span.attributes.get(schema.CALL_SITE) or f"{self.frame.file}:{self.frame.line}"

    def _skip_reason(self) -> str:
        if self.skipped_for:
            return f"{_SKIPS[self.skipped_for][0]}, so Dynamo skips its code for good"
        if self.breaks:
            return f"graph break that Dynamo cannot resume from: {next(reversed(self.breaks.values())).type}"
        return "Dynamo found nothing in it to compile"


def _is_recompile(compile_id: str | None, metrics: Fields) -> bool:
    if "recompile_reason" in metrics:
        return bool(metrics["recompile_reason"])
    return bool(compile_id and "/" in compile_id and not compile_id.endswith("/0"))  # an old log


def frame_attributes(frame: FrameInfo) -> dict[str, Any]:
    return {
        schema.FUNCTION: frame.function,
        schema.FILE: frame.file,
        schema.LINE: frame.line,
        schema.RESUMES_AT: frame.resumes_at,
        schema.CALL_SITE: frame.circumstances and frame.circumstances.call_site,
        schema.PROFILED: frame.circumstances and frame.circumstances.profiler,
    }
