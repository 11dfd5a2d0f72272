"""A session's way out: who this process is, and the courier or providers that its data goes to."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch_otel_exporters import credentials, folders, job_signals
from torch_otel_exporters.client import CourierClient
from torch_otel_exporters.env import Environment
from torch_otel_exporters.folders import new_run_id
from torch_otel_exporters.journal import Journal
from torch_otel_exporters.records import Attributes, Link, LogRecord
from torch_otel_exporters.values import clean_attributes

from ... import launch, safety, schema
from ..._torch import process_facts, process_group
from ..steps.open_work import Fate, OpenWork
from ..steps.sampling import StepIdentity, StepIds, share_of_trace
from ..tracing.meters import Meters
from ..tracing.sinks import CourierSink, ProcessorSink, Sink
from ..tracing.tracer import Tracer
from . import app_provider, identity, output_plan
from .options import Options

WATCHER = "torch_otel.watchdog.watcher:JobWatcher"  # the courier imports it; a job never does
_FLUSH_THREAD = "torch-otel-flush"
_session_numbers = itertools.count()


class Output:
    """Makes the tracer and the meters, and connects them to what the `OutputPlan` names.

    The SDK is imported only if the plan has a provider, an exporter or a sampler.
    """

    def __init__(
        self, options: Options, arguments: Mapping[str, Any], environment: Environment
    ) -> None:
        self.open_work: OpenWork | None = None
        self.courier: CourierClient | None = None
        self._processor_sink: ProcessorSink | None = None
        self._options, self._number = options, next(_session_numbers)
        self._group: Callable[[], object] = type(None)  # the process group that was last joined
        self._learning = threading.RLock()
        # A spawned worker that runs instrument() again joins its parent's run and courier.
        is_worker = identity.is_importing_main() or process_facts.is_data_worker()
        shared = Journal.of_parent() if is_worker else None
        self._given = output_plan.given_resource(options.service_name, environment)
        self._chosen_run_id = options.run_id or self._given.get(schema.RUN_ID)
        inherited = shared.run_id if shared else identity.inherited_run_id(os.environ)
        self.identity = identity.detect(self._chosen_run_id or inherited, os.environ)
        self._has_claimed_rank = self.identity.rank is not None and not shared
        if self._has_claimed_rank:
            launch.claim_rank(self.identity.run_id)
        self._plan = plan = output_plan.plan(options, arguments, environment, self.identity.run_id)
        self._facts = output_plan.base_resource()
        self._given = app_provider.resource(plan.tracer_provider, self._given)
        self._instance = os.urandom(8).hex()
        self._resource = self._current_resource()
        self._has_sampler = bool(environment.text("OTEL_TRACES_SAMPLER"))
        self._errors_counted: dict[str, int] = dict(safety.errors)
        self.meters = Meters(plan.meter_provider)
        links: tuple[Link, ...] = environment.get("TRACEPARENT", identity.parse_traceparent, ())
        limits = output_plan.span_limits(environment)
        self.tracer = Tracer(
            Sink(), options.max_spans, options.capture_values, limits, links, options.capture_text
        )
        credentials.note_environment()
        self.provider = plan.tracer_provider
        if plan.span_exporter is not None:
            from ..tracing import sdk

            self.provider = sdk.ExporterProvider(plan.span_exporter, self._resource)
        self._connect(shared)
        is_first = not (shared or self.identity.rank or os.environ.get("LOCAL_RANK", "0") != "0")
        if plan.is_default and not plan.courier:
            safety.say("nothing is exported, as the working folder has been deleted")
        elif plan.tracer_provider is not None and not plan.courier and is_first:
            safety.say_once(
                "your tracer provider has no OTLP exporter that we know, so hangs and lines of code "
                "are not found, and its spans are only a sample of the steps and calls. For those, "
                "set OTEL_EXPORTER_OTLP_ENDPOINT or TORCH_OTEL_OUTPUT_DIR"
            )
        elif plan.is_default and self.courier and is_first:
            safety.say(
                f"writing to {self.run_folder} (see it with `torch-otel report`); "
                "set OTEL_EXPORTER_OTLP_ENDPOINT to send to a backend instead"
            )

    def _connect(self, shared: Journal | None) -> None:
        try:
            if self._plan.courier:
                self.open_work = None if shared else OpenWork()
                if self.open_work:
                    self.open_work.show_wish_for_samples(self._options.sample_stacks)
                self.courier = CourierClient(
                    self._plan.courier,
                    self._resource,
                    run_id=self.identity.run_id,
                    watcher=WATCHER,
                    watcher_descriptor=self.open_work.descriptor if self.open_work else None,
                    shared=shared,
                )
        except OSError as error:
            job_signals.reraise_if_from_handler()
            safety.say(
                f"nothing is exported, as the export process cannot start: {error.strerror or error}"
            )
        sink = CourierSink(self.courier) if self.courier else Sink()
        if self.courier and self._plan.shared_processor:
            sink = self._processor_sink = ProcessorSink(self.courier)
            self._share_with_processor()
        if self.provider is not None:
            from ..tracing import sdk, sdk_sinks

            sink = sdk_sinks.ProviderSink(sdk.tracer_with_own_ids(self.provider), sink)
        elif self._has_sampler:
            from ..tracing import sdk

            sink = sdk.configured_sampler(sink)
        self.tracer.use(sink)

    def _share_with_processor(self) -> None:
        if self._processor_sink:
            folder = None if self.shares_a_courier else self.run_folder
            self._plan.shared_processor.share_with(
                safety.shielded(self._processor_sink.take), folder
            )

    @property
    def is_first_session(self) -> bool:
        return self._number == 0

    @property
    def shares_a_courier(self) -> bool:
        return self.courier is not None and self.courier.is_worker

    def become_a_job(self) -> None:
        """A child that takes steps or joins a group is a rank, and needs its own courier."""
        assert self._plan.courier is not None
        self.publish()
        spool = f"{self._plan.courier.spool_folder}-{os.getpid()}"
        self._plan = self._plan._replace(courier=self._plan.courier._replace(spool_folder=spool))
        self._instance = os.urandom(8).hex()
        self._resource = self._current_resource()
        self._connect(None)

    def _current_resource(self) -> Attributes:
        process = {schema.INSTANCE: self._instance, schema.PID: os.getpid()}
        version = {schema.TORCH_VERSION: process_facts.version()}
        found = {**process, **version, **self._facts, **self.identity.attributes(), **self._given}
        found[schema.RUN_ID] = self.identity.run_id
        if schema.INSTANCE in self._given:  # all processes of a pod get the same one
            found[schema.PROCESS] = self._instance
            if self.identity.is_distributed:
                found[schema.INSTANCE] += f"-rank{self.identity.rank}"
        return clean_attributes(found)

    def add_facts(self, facts: Attributes) -> None:
        """Resource attributes that became known after the start."""
        self._facts.update(facts)
        resource = self._current_resource()
        if resource != self._resource:
            self._resource = resource
            if self.courier:
                self.courier.set_resource(resource)
            self.meters.describe_rank(resource)

    def learn_rank(self) -> bool:
        """Ask torch.distributed, which may have started after us. True if that was news."""
        with self._learning:
            before, group = self.identity, process_group.default()
            if found := process_facts.rank_and_world_size():
                self.identity = before._replace(rank=found[0], world_size=found[1])
                if self._group() is not group:  # a forked worker's is its parent's
                    self._group = weakref.ref(group)
                    self._join_group()
            if self.identity != before or schema.TORCH_VERSION not in self._resource:
                self.add_facts({})
            return self.identity != before

    def _join_group(self) -> None:
        """Take rank 0's run id if no variable gave one, and agree on an id for this start."""
        who = self.identity
        is_settled = who.is_shared or not who.is_distributed
        proposal, gives_way = f"{new_run_id()} {who.run_id}", not is_settled and bool(who.rank)
        if agreed := process_group.agree(
            f"torch_otel/group/{who.restart_count}", proposal, gives_way
        ):
            start_id, _, run_id = agreed.partition(" ")
            # Under `torch-otel run` on several hosts, each began with an id of its own.
            run_id = self._chosen_run_id or run_id
            self.identity = who._replace(run_id=run_id, start_id=start_id, is_shared=True)
        if self.identity.run_id != who.run_id and (config := self._plan.courier):
            name = folders.folder_name(self.identity.run_id)
            folder = config.run_folder and os.path.join(os.path.dirname(config.run_folder), name)
            self._plan = self._plan._replace(courier=config._replace(run_folder=folder))
            if self._has_claimed_rank:
                launch.claim_rank(self.identity.run_id)
            if self.courier and not self.shares_a_courier:
                self.courier.rename_run(self.identity.run_id, folder)
                self._share_with_processor()
        if self.shares_a_courier:
            self.become_a_job()

    def warn_if_ranks_are_apart(self) -> None:
        if self.identity.is_distributed and not self.identity.is_shared:
            safety.say_once(
                "the ranks of this job cannot agree on a run id, so their traces will not join; "
                "set TORCH_OTEL_RUN_ID to the same new value on all of them"
            )

    def step_identity(self) -> StepIdentity:
        who, rank = self.identity, self.identity.rank or 0
        world_size = max(who.world_size or 1, rank + 1)
        share = share_of_trace(rank, world_size, self.tracer.max_spans, self._options.detail_ranks)
        # A server's workers share a run, but each counts its own steps.
        start_id = who.start_id + (self._instance if who.is_shared and who.rank is None else "")
        ids = StepIds.of_run(who.run_id, who.restart_count, self._number, share.group, start_id)
        name = f"{schema.STEP} rank {rank}" if who.is_distributed else schema.STEP
        # A provider's resource is fixed, so there these go on the spans.
        keys = schema.ON_SPANS if self.provider is not None else ()
        common = self.tracer.clean({key: who.attributes().get(key) for key in keys})
        self.meters.has_detail = share.reports_detail
        self.meters.describe_rank(self._resource)
        return StepIdentity(name, ids, share, common)

    def publish(self) -> None:
        """Hand over the metrics that have been collected."""
        for where, count in list(safety.errors.items()):
            if new := count - self._errors_counted.get(where, 0):
                self._errors_counted[where] = count
                self.meters.add(schema.ERRORS, new, where)
        points = self.meters.take()
        if self.courier:
            self.courier.supervise()
            self.courier.add_points(points)

    @property
    def run_folder(self) -> str | None:
        return self._plan.courier.run_folder if self._plan.courier else None

    def keep_records(self, records: list[LogRecord]) -> None:
        """Summaries are made from them too, and warnings are also sent as log records."""
        if records and self.courier:
            self.courier.keep_records(records)

    def flush_for_processor(self, deadline: float) -> None:
        """The app has flushed its provider, whose processor hands our spans to our courier."""
        is_ours = threading.current_thread().name == _FLUSH_THREAD
        if self.courier and self._processor_sink and not is_ours:
            self.courier.flush(max(0.0, deadline - time.monotonic()))

    def flush(self, deadline: float) -> bool:
        providers = [p for p in (self.provider, self._plan.meter_provider) if p is not None]
        delivered = [_flush_provider(provider, deadline) for provider in providers]
        if self.courier:
            return self.courier.flush(max(0.0, deadline - time.monotonic())) and all(delivered)
        return all(delivered) and self._plan.courier is None

    def close(self, deadline: float, at_exit: bool, has_crashed: bool) -> None:
        self.warn_if_ranks_are_apart()
        if self._has_claimed_rank:
            launch.release_rank()
        self.tracer.close(end_open_spans=not (has_crashed and self.courier))
        if self._processor_sink:
            self._plan.shared_processor.share_with(None)
        if self.provider is not None:
            is_ours = self._plan.span_exporter is not None
            # At exit the app's provider has a hook of its own, and may have shut down already.
            if (is_ours or not at_exit) and _flush_provider(self.provider, deadline) and is_ours:
                self.provider.shutdown()
        if self.open_work and has_crashed:
            self.open_work.show_rank(False)
            self.open_work.show_fate(Fate.UNWATCHED)
            self.open_work.clear_ranges()  # the tap has stopped, so it would not see one end
        elif self.open_work:
            self.open_work.clear()
        if self.courier:
            self.courier.close(max(0.0, deadline - time.monotonic()))

    def after_fork(self) -> None:
        self.open_work, self.identity = None, self.identity._replace(is_shared=True)
        self._learning = threading.RLock()
        self.tracer.after_fork()
        self.meters.after_fork()


def _flush_provider(provider: Any, deadline: float) -> bool:
    """The SDK's force_flush can ignore its timeout for half a minute, so it gets a thread."""
    results = []

    def flush() -> None:
        method = getattr(provider, "force_flush", None)
        milliseconds = max(1, int((deadline - time.monotonic()) * 1000))
        results.append(method is None or method(milliseconds) is not False)

    try:
        safety.start_thread(_FLUSH_THREAD, flush).join(max(0.0, deadline - time.monotonic()))
    except RuntimeError:  # Python 3.12 starts no threads at exit
        job_signals.reraise_if_from_handler()
        flush()
    return results == [True]
