"""Many ranks in one process: the real steps and span builders, on a made-up clock."""

from unittest import mock

from torch_otel import schema
from torch_otel._torch.frames import FrameInfo
from torch_otel._torch.recorder import HIT, Call, Range, StepEvents, StepTimes
from torch_otel.adapters.calls import call_spans
from torch_otel.adapters.compile.phases import CompileMapper, PhaseStack
from torch_otel.core.steps.lifecycle import Steps
from torch_otel.core.steps.sampling import StepIdentity, StepIds, share_of_trace
from torch_otel.core.tracing import clock
from torch_otel.core.tracing.meters import Meters
from torch_otel.core.tracing.sinks import ListSink
from torch_otel.core.tracing.tracer import Tracer
from torch_otel.reporting.for_backends.reporter import Reporter
from torch_otel_exporters.courier.writer import Occasion, Writer
from torch_otel_exporters.otlp.otlp_json import metrics_request
from torch_otel_exporters.records import add_points
from torch_otel_exporters.settings import CourierConfig

MS = 10**6
SHORT_BATCH = "0/0: tensor 'x' size mismatch at index 0. expected 16, actual 13"
ENTRY = {schema.FUNCTION: "forward", schema.COMPILE_ID: "0/0"}
LABELS = call_spans.Labels(
    "forward",
    " forward",
    "torch.cache_lookup forward",
    "torch.compiled_region forward",
    ENTRY,
    {**ENTRY, schema.LOOKUP_RESULT: "hit"},
    {},
)


class Rank:
    """Stands in for the recorder as well, and gives each step a compiled call and a collective."""

    def __init__(self, rank, world_size, collective="gloo:all_reduce", clock_error=0, budget=0.01):
        self.rank, self.world_size, self.collective = rank, world_size, collective
        self.now = 1_800_000_000 * 10**9 + clock_error
        self._sink = ListSink()
        tracer = Tracer(self._sink, 5000)
        share = share_of_trace(rank, world_size, 5000, 8)
        ids = StepIds.of_run("simulated", 0, 0, share.group)
        identity = StepIdentity(schema.STEP, ids, share, {})
        self._meters = Meters(None)
        self.steps = Steps(tracer, self._meters, budget, identity, lambda: self.now)
        self.steps.use(self, None)
        self._readings = {}
        self.steps.exporting.add(
            lambda step, events: (
                events and call_spans.emit_step(tracer, lambda _: LABELS, step, events)
            )
        )
        self._mapper = CompileMapper(tracer, lambda *_: None)
        self.resource = {
            schema.RUN_ID: "simulated",
            schema.RANK: rank,
            schema.WORLD_SIZE: world_size,
        }
        self.resource[schema.INSTANCE] = f"rank {rank}"
        self.for_backends, self._writer, self._totals = [], None, {}

    def open_step(self, token, *_):
        self._start = self.now

    def leave_step(self, token, end):
        t = self._start
        call = Call(1, HIT, t + 1, t + 900, t + 1000, t + MS, t + 1100, t + 1900, 1, None)
        wait = Range(self.collective, end - self._waited, end, 2, False)
        events = StepEvents([call], [wait] if self.collective else [], [], False)
        self._readings[token] = events, self._times

    def close_step(self, token, wanted, clock_offset):
        events, self._closed_times = self._readings.pop(token)
        return events if wanted else None

    def take_times(self):
        return self._closed_times

    @property
    def spans(self):
        self.steps.judge_batch()
        return self._sink.records

    def step(
        self,
        milliseconds=20,
        compile_ms=0,
        wait_ms=0,
        function="forward",
        reason=SHORT_BATCH,
        number=None,
        input_ms=0,
        gc_ms=0,
        cpu_wait_ms=0,
        before_ms=0,
        tokens=0,
        error=None,
    ):
        self.now += int(before_ms * MS)
        with mock.patch.object(clock, "offset", 0):
            step = self.steps.begin_with_tokens((number, tokens))
        if compile_ms:
            stack, frame = PhaseStack(), FrameInfo(function, "train.py", 1)
            numbered = {schema.STEP_NUMBER: step.number}
            step.keep_whole()
            compile = self._mapper.start_compile(
                stack, "dynamo", self.now, {"compile_id": "0/1"}, step, frame, numbered
            )
            compile.add_reasons([reason], self.now)
            for _ in range(90):
                self._mapper.start_phase(stack, "pass", self.now)
                self._mapper.end_phase(stack, "pass", self.now + 1)
            self._mapper.end_phase(stack, "dynamo", self.now + compile_ms * MS)
        self._waited = int(wait_ms * MS) + 1000
        is_nccl = not (self.collective or "").startswith("gloo")
        waited = 0 if is_nccl else self._waited
        self._times = StepTimes(
            int(input_ms * MS),
            int(waited),
            int(gc_ms * MS),
            int(cpu_wait_ms * MS),
            uses_nccl=is_nccl,
        )
        step.add_time("compile", compile_ms * MS)
        milliseconds += input_ms + gc_ms
        self.now += int((milliseconds + compile_ms + wait_ms) * MS)
        step.leave(error, self.now)

    def take_lists(self):
        return self.steps.ledger.lists.take(self.steps.ledger.missing, self.steps.sampler.typical)

    def write(self, folder, facts=None, logs=()):
        resource = self.resource | (facts or {})
        writer = Writer(CourierConfig({}, str(folder)))
        writer.put_spans(resource, self.spans)
        self.steps.ledger.count()
        writer.keep_logs(resource, [*self.take_lists(), *logs])
        writer.put_json("metrics", metrics_request(resource, self._meters.take(), 1, self.now))

    def ship(self, folder=None, occasion=Occasion.ROUTINE, logs=()):
        """As a courier does twice a second. What only a backend would get is in `for_backends`."""
        if self._writer is None:
            self._writer = Writer(CourierConfig({}, folder and str(folder)))
            self._writer.listener = Reporter(
                lambda _, spans: self.for_backends.extend(spans), lambda: self.now
            )
        self._writer.put_spans(self.resource, self.spans)
        self._sink.records.clear()
        self.steps.ledger.count()
        self._writer.keep_logs(self.resource, [*self.take_lists(), *logs])
        add_points(self._totals, self._meters.take())
        with mock.patch("time.time_ns", lambda: self.now):
            self._writer.keep_latest_points(self.resource, self._totals, 1)
        self._writer.let_listener_report(occasion)
