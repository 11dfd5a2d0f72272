"""Every span, event, attribute and metric, declared once. docs/telemetry.md is made from this."""
# ruff: noqa: E501

from typing import NamedTuple

from torch_otel_exporters import records
from torch_otel_exporters.records import Instrument


class Entry(NamedTuple):
    """One exported name, as the reference lists it."""

    name: str
    kind: str  # "span", "event", or an attribute's type
    description: str
    private: bool = False  # may hold user values or source text


VERSION = records.VERSION

SECTIONS: dict[str, list[Entry]] = {}
METRICS: dict[Instrument, tuple[str, ...]] = {}  # with the names of their labels


def _section(title: str) -> None:
    SECTIONS[title] = []


def _add(name: str, kind: str, description: str, private: bool = False) -> str:
    next(reversed(SECTIONS.values())).append(Entry(name, kind, description, private))
    return name


def _metric(name: str, kind: str, unit: str, description: str, *labels: str, bounds: tuple[float, ...] = ()) -> Instrument:  # fmt: skip
    instrument = Instrument(name, kind, unit, description, bounds)
    METRICS[instrument] = labels
    return instrument


# fmt: off
_section("Steps")
STEP = _add("torch.step", "span", "One training step or request. In a job with several ranks, `rank N` follows the name.")
OUTSIDE_STEPS = _add("torch.outside_steps", "span", "Work that began as an automatic step, but that no optimizer step ended. Also a process that died between steps.")
STEP_NUMBER = _add("torch.step.number", "int", "The step's number. Also on a compile that happened in the step.")
STEP_EPOCH = _add("torch.step.epoch", "int", "How often step numbers have started again in this run.")
STEP_SOURCE = _add("torch.step.source", "string", "`explicit`, `optimizer`, `request` (a server span of an app's provider) or `profiler`.")
STEP_TYPICAL = _add("torch.step.typical_duration", "double", "Median seconds of this rank's latest steps, sampled or not.")
STEP_SLOW = _add("torch.step.slow", "bool", "The step took 1.5 times the typical time, and at least 5 ms more. A step with more tokens than usual is allowed as much more time.")
STEP_DETAIL = _add("torch.step.has_detail", "bool", "False if the budget left out the step's calls and ranges. The metrics still count them.")
STEP_SLOW_REASON = _add("torch.step.slow_reason", "string", "On a slow step: the category below that explains most of its excess, `extra_calls` (such as an evaluation pass), `device` (work that was queued there) or `unknown`.")
STEP_LOCATION = _add("torch.step.location", "string", "On a slow step: `file:line`, in the user's own code, of most of its excess. Absent if the stack samples do not tell.")
STEP_CALL = _add("torch.step.library_call", "string", "With it: the library call beneath that line.")
STEP_THREAD = _add("torch.step.thread", "int", "On a slow step: Python's id of its thread, unless that is the main one.")
STEP_TOKENS = _add("torch.step.tokens", "int", "The step's size, as given to `step(tokens=)`.")
STEP_ROUTE = _add("torch.step.route", "string", "The name of the server span that the step lies in, or an `http.route` that you have set on the step.")
STEP_TIME = "torch.step.time"
CATEGORIES = {
    "compile": "in compiles",
    "compile_wait": "waiting for a compile that another thread or task ran",
    "input": "waiting for a DataLoader",
    "checkpoint": "in `torch.save` and distributed checkpoints",
    "gc": "in Python's garbage collector",
    "collective": "waiting for a collective: asleep on the host for gloo or MPI, and on its stream for NCCL and its like",
    "profiler": "starting, stopping and exporting a profiler",
    "cpu_contention": "waiting for a CPU, or, in a slow step, for the GIL",
}
# Ranks are compared without these, in the report and in the alerts.
NOT_OWN_WORK = ("collective", "compile", "compile_wait", "cpu_contention")
TIME_IN = {name: _add(f"{STEP_TIME}.{name}", "double", f"Seconds of the step {what}.") for name, what in CATEGORIES.items()}
STEP_OWN_BEFORE = _add("torch.step.own_time_before", "double", "Seconds since the step before it ended, less compiles and waits in collectives.")
STEP_MISSING = _add("torch.step.missing_categories", "string[]", "The categories that this process cannot measure. Their time is counted as work.")
STARTUP = _add("torch.startup", "span", "From the start of the process to its first step. Sent when that step has ended.")
STARTUP_PARTS = {
    "imports": "in imports",
    "process_group": "setting up process groups",
    "weights": "loading weights",
    "first_batch": "waiting for a DataLoader",
    "before_instrument": "before `instrument()`, other than what is known to be imports",
    "other": "in anything else but compiles",
}
STARTUP_IN = {name: _add(f"torch.startup.time.{name}", "double", f"On it: seconds {what}.") for name, what in STARTUP_PARTS.items()}
STARTUP_LOCATION = _add("torch.startup.location", "string", "On it: `file:line`, in the user's own code, of most of its largest part.")
PHASES = ("forward", "backward", "optimizer", "other")
CRASH = _add("torch.crash", "span", "The exception that ended the program, where no automatic step has it.")
EXIT = _add("torch.exit", "span", "The program ended in good order, although one of its steps had failed.")
GPU_BUSY = _add("torch.gpu.busy", "double", "Seconds in which a kernel, copy or memset ran, from where the step before ended to this step's last GPU activity. Needs a profile.")
GPU_IDLE = _add("torch.gpu.idle", "double", "The rest of that time, in seconds.")
GPU_EXPOSED = _add("torch.gpu.exposed_communication", "double", "Seconds in which only communication kernels ran.")

_section("Steps on the device")
DEVICE_STEP = _add("torch.device_step", "span", "On an accelerator: the step on its stream, at the device's times. The step's own span has these attributes too.")
DEVICE_TIME = _add("torch.device.time", "double", "Seconds of the step on its stream, less those in which it is known to have been starved. This is not busy time: gaps between kernels count.")
DEVICE_STARVED = _add("torch.device.starved", "double", "Seconds in which the stream had none of the steps' work: before this step, and while the host was in a DataLoader, a compile, a checkpoint or a profiler.")
DEVICE_COLLECTIVE = _add("torch.device.collective", "double", "Seconds in which a collective was under way, overlapped or not. On `nccl2`, an asynchronous one counts only while it is waited for. Absent if the step had more than one for each millisecond.")
DEVICE_QUEUED = _add("torch.device.queued", "double", "Seconds in which the stream is known to have had work queued, other than waits for collectives.")
DEVICE_PHASES = {
    "before_backward": "before its last backward pass began, which is mostly the forward pass",
    "queued_before_backward": "in the part of that for which it is known to have had work queued",
    "backward": "in backward passes",
    "optimizer": "in optimizer steps",
}
DEVICE_IN = {name: _add(f"torch.device.phase.{name}", "double", f"Seconds of the stream {what}, without its waits.") for name, what in DEVICE_PHASES.items()}
DEVICE_LAG = _add("torch.device.lag", "double", "On the step: seconds from its start on the host to its start on the device.")
DEVICE_DURATION = _add("torch.device.duration", "double", "On the step: seconds from its start to its end on the device. The step's categories, slowness and metrics are by this time.")

_section("Every step, in run folders")
STEPS_EPOCH = _add("torch.steps.epoch", "int", "On a log record with one item for each step in each list: their epoch.")
STEPS_START = _add("torch.steps.start", "int", "The Unix nanoseconds that `offsets` count from.")
STEPS_NUMBERS = _add("torch.steps.numbers", "int[]", "Their numbers.")
STEPS_OFFSETS = _add("torch.steps.offsets", "int[]", "Their starts. This list and the next ones are in microseconds, and one of zeros is left out.")
STEPS_DURATIONS = _add("torch.steps.durations", "int[]", "Their durations.")
STEPS_GAPS = _add("torch.steps.gaps", "int[]", "The time from the end of the step before each.")
STEPS_IN = {name: _add(f"torch.steps.time.{name}", "int[]", f"As `{key}`.") for name, key in TIME_IN.items()}
STEPS_BEFORE = {name: _add(f"torch.steps.before.{name}", "int[]", "The same, in the gap.") for name in ("input", "checkpoint", "profiler", "compile", "collective")}
STEPS_QUEUED = _add("torch.steps.queued", "int[]", "As `torch.device.queued`. On an accelerator, all these lists are in the device's time.")
STEPS_ON_DEVICE = {name: _add(f"torch.steps.device.{name}", "int[]", f"As `{key}`.") for name, key in DEVICE_IN.items()}
STEPS_REASONS = _add("torch.steps.slow_reasons", "string[]", "Empty for a step that was not slow.")
STEPS_TOKENS = _add("torch.steps.tokens", "int[]", "As `torch.step.tokens`.")
STEPS_THREADS = _add("torch.steps.threads", "int[]", "As `torch.step.thread`, with 0 for the main thread.")
STEPS_ROUTES = _add("torch.steps.routes", "string[]", "As `torch.step.route`.")
STEPS_SKIPPED = _add("torch.steps.skipped", "int[]", "How many short, ordinary steps were left out of the lists just before each.")
STEPS_SKIPPED_TIME = _add("torch.steps.skipped_time", "int[]", "The sum of their durations.")
STEPS_TRAIN = _add("torch.steps.training", "bool", "The process has made an optimizer, so the time between its steps is not idle.")
ROUTES = _add("torch.routes.names", "string[]", "On a log record that counts every step with a route by its duration: the route of each count.")
ROUTE_BUCKETS = _add("torch.routes.buckets", "int[]", "With it: k, for durations of about 1.02 to the power of k nanoseconds.")
ROUTE_COUNTS = _add("torch.routes.counts", "int[]", "With it: the counts.")

_section("Stack samples and memory, in run folders")
SAMPLES = _add("torch.samples", "string", "On a log record: a few seconds of one thread's stack samples, as JSON. They name files, lines and functions, and hold no value.")
SAMPLES_OF = _add("torch.samples.of", "int", "With it: the thread, as in `torch.steps.threads`, or -1 for a DataLoader's worker.")
SAMPLES_PROBLEM = _add("torch.samples.problem", "string", "On a log record: why the process's stacks cannot be sampled.")
WORKERS = _add("torch.dataloader.workers", "int[]", "On a log record: the pids of the workers that a DataLoader has just started.")
MEMORY_READINGS = _add("torch.memory.readings", "int[]", "On a log record, five numbers for each reading: Unix milliseconds, the steps begun so far, and the kibibytes of the job, of its workers and of its device.")
MEMORY_LIMIT = _add("torch.memory.limit", "int", "With it: the bytes that its cgroup allows, or else that its host has.")
MEMORY_LEFT = _add("torch.memory.left", "int", "With it: the bytes of those that are free, or can be freed.")
MEMORY_KILLS = _add("torch.memory.kills", "int", "With it: how many processes of its cgroup the kernel has killed for memory since the last such record.")

_section("Hangs")
STACK = _add("code.stacktrace", "string", "On the record of a step that runs long, and on its span if it never ends: its thread's Python stack, innermost frame first, without values.")
STACK_SOURCE = _add("torch.stall.stack_source", "string", "`py-spy`; or `in-process` or `none`, and why.")
STALL_LOCATION = _add("torch.stall.location", "string", "`file:line` of the innermost frame in the user's own code.")
STALL_ACTIVITY = _add("torch.stall.activity", "string", "What a rank that makes no progress is in: `collective`, `compile`, `checkpoint`, `profiler`, `input` or `other`; `device` if it waits for its device, which may be in a collective that has no record; `unclear` if nothing shows whether it waits for a peer; `busy` if it runs operators or computes; and `idle` if it waits to be given a request. A last record says `over`.")
STALL_STREAM = _add("torch.stall.stream", "string", "`busy` if the steps' stream has unfinished work, or `idle`. Absent if that could not be read.")
STALLED_FOR = _add("torch.stall.duration", "double", "Seconds since it last began a step, a range or a compiled call, or was last busy.")
FLIGHT_RECORD = _add("torch.flight_recorder", "span", "One rank's imported dump, with a child for each collective in flight.")
IN_FLIGHT = _add("torch.collective.in_flight", "string[]", "From torch's flight recorder, oldest first: `group#number operation sizes`. A send or a receive has no number.")
PASSED = _add("torch.collective.passed", "string[]", "With it: `group#number` of the last collective that the rank finished in each group.")
GROUPS = _add("torch.collective.groups", "string[]", "With it: `group=ranks` for groups of up to 64.")

STALL = _add("torch.stall", "span", "A stall of 5 s or more, from its start until now, with the attributes above. `rank N` follows the name, as for a step. It is a child of its step, and is sent again as the stall goes on. Its status is ERROR, but not in the first minute of a wait for peers, or of a pause before the first step.")
STUCK_FOR = _add("torch.stuck_request.duration", "double", "On a log record and a `torch.stall` span: the seconds so far of one request that is stuck while its process is not.")

_section("Findings and summaries, for a backend")
FINDING = _add("torch.finding", "span", "One finding, linked to the step that shows it. A process sends those that it can make by itself, and `report --send` the others. A process sends one again, in the same trace, when its cost has grown fourfold.")
MESSAGE = _add("message", "string", "The finding's message once more, under a name that Jaeger's page shows before the others.")
FINDING_PARTS = {
    "kind": ("string", "As in `report --json`."),
    "message": ("string", "What happened."),
    "fix": ("string", "What to change, where that is known."),
    "rank": ("int", "The rank that it is about, if it is about one."),
    "location": ("string", "`file:line` in the user's own code."),
    "seconds": ("double", "The time that it had cost when it was sent."),
    "trace_id": ("string", "The trace of the linked step, for a backend that shows no links."),
}
OF_FINDING = {name: _add(f"{FINDING}.{name}", *declared) for name, declared in FINDING_PARTS.items()}
SUMMARY = _add("torch.summary", "span", "What `report` needs of one process's last 5 to 60 s, in a packed form. Up to an hour of them share a trace.")
SUMMARY_PLACE = _add("torch.summary.place", "string", "`writer/number/part/parts`: an id of the courier, the summary's number from 0, and this span's place among those that hold it.")
SUMMARY_DATA = _add("torch.summary.data", "string", "The packed form, cut into attributes of 2,000 characters whose names end in `.0`, `.1` and so on.")
RUN = _add("torch.run", "span", "Makes a process's summaries easy to find. It has `torch.run.id`, and its trace id is theirs with the last bit flipped.")
RUN_LISTED = _add("torch.run.listed", "string", "On it: `yes` for the first ranks, from which runs are listed.")

_section("The GPU's health, if NVIDIA's Python bindings are installed")
GPU_THROTTLED = _add("torch.gpu.throttled_by", "string[]", "On a log record when it changes, on a stall's records, and on the spans that a death cut short: what holds the GPU's clocks down.")
GPU_ECC_ERRORS = _add("torch.gpu.uncorrected_ecc_errors", "int", "With it: those since the job began to use the GPU.")
GPU_XIDS = _add("torch.gpu.xid_errors", "int[]", "With it: the numbers of the Xid errors since then.")
GPU_PROBLEM = _add("torch.gpu.nvml_error", "string", "With it: why NVML no longer answers, such as `GPU is lost`.")

_section("Compiles")
COMPILE = _add("torch.compile", "span", "One root compile; the function's name follows. Its children keep torch's step names.")
COMPILE_ID = _add("torch.compile.id", "string", "Torch's id, as tlparse shows it. Not unique: backward compiles share it, and `reset()` reuses it.")
KIND = _add("torch.compile.kind", "string", "`forward`, `backward`, `compiled_autograd`, `export`, `aot_inductor`, `precompile`, `cuda_graph`, `autotune` (at run time), `triton` (a kernel that Triton compiled or autotuned outside Inductor) or `other`.")
OUTCOME = _add("torch.compile.outcome", "string", "`compiled`, `skipped`, `failed` or `limit_reached`.")
RECOMPILE = _add("torch.compile.recompile", "bool", "The function had been compiled before, and no entry matched.")
CAUSE = _add("torch.compile.cause", "string", "`shape`, `dtype`, `device`, `requires_grad`, `value`, `type`, `container`, `function_patched`, `global_state`, `aliasing`, `backend`, `shared_code`, `concurrent` or `other`.")
CAUSE_DETAIL = _add("torch.compile.cause_detail", "string", "One line with the variable and, where known, its old and new value. Text is given only by its type and length, unless `capture_text` is on.")
CAUSE_VARIABLE = _add("torch.compile.cause_variable", "string", "The variable whose guard failed.")
CAUSE_ENTRY = _add("torch.compile.cause_entry", "string", "The id of the cache entry that came closest to matching.")
CAUSE_LOCATION = _add("torch.compile.cause_location", "string", "`file:line` where the variable is used, or else of the user's call.")
CAUSE_SOURCE = _add("torch.compile.cause_source", "string", "That line's text.", private=True)
FIX = _add("torch.compile.fix", "string", "A tested fix for this variable. Absent where none is known.")
CALL_SITE = _add("torch.compile.call_site", "string", "`file:line` of the user's call that led to the compile.")
EXPECTED = _add("torch.compile.expected", "bool", "The only change is between training and evaluation, which needs a graph each.")
PROFILED = _add("torch.compile.under_profiler", "string", "`on` or `with_stack`, if the compile ran under a profiler of the user's.")
LIMIT_ELSEWHERE = _add("torch.compile.recompile_limit_elsewhere", "int", "A higher limit that another thread set, and that does not hold in this one.")
AFTER_WARMUP = _add("torch.compile.after_warmup", "bool", "The compile began after `mark_warm()`.")
WARMED_UP = _add("torch.compile.warmed_up", "bool", "On a log record in a run folder: `mark_warm()` has been called.")
HEADROOM = _add("torch.compile.headroom", "int", "Further compiles of this function that torch will allow.")
LIMIT = _add("torch.compile.recompile_limit", "int", "The limit in force on the compiling thread.")
SKIP_REASON = _add("torch.compile.skip_reason", "string", "Why a skipped frame runs eagerly, where torch says.")
SUPPRESSED = _add("torch.compile.suppressed", "bool", "The compile failed, and `suppress_errors` made the function run eagerly.")
FAILED_STEP = _add("torch.compile.failed_step", "string", "The innermost step that the failure passed through.")
RESUMES_AT = _add("torch.compile.resumes_at_line", "int", "The frame is the rest of the function after a graph break on this line.")
BACKDATED = _add("torch.compile.backdated", "bool", "Made from torch's metrics alone, so it has totals and no steps.")
FUNCTION = _add("code.function.name", "string", "The user's function, with its class for a method.")
FILE = _add("code.file.path", "string", "Its file. On a graph break, the file of the break.")
LINE = _add("code.line.number", "int", "Its first line. On a graph break, the line of the break.")
GUARD_COUNT = _add("torch.compile.guard_count", "int", "Guards that Dynamo installed, before duplicates are merged.")
SHAPE_GUARD_COUNT = _add("torch.compile.shape_guard_count", "int", "Guards on symbolic shapes.")
OP_COUNT = _add("torch.compile.graph_op_count", "int", "Operators in the captured graph.")
NODE_COUNT = _add("torch.compile.graph_node_count", "int", "Nodes in the captured graph.")
INPUT_COUNT = _add("torch.compile.graph_input_count", "int", "Inputs of the captured graph.")
CACHE_SIZE = _add("torch.compile.cache_size", "int", "Entries that the function had before this compile.")
RESTARTS = _add("torch.compile.restarts", "int", "Times that Dynamo traced the frame again. A restart is not a failure.")
DYNAMO_TIME = _add("torch.compile.time.dynamo", "double", "Seconds in the frame's whole compile, the backend included.")
AOT_TIME = _add("torch.compile.time.aot_autograd", "double", "Seconds in the backend, Inductor included.")
INDUCTOR_TIME = _add("torch.compile.time.inductor", "double", "Seconds in Inductor.")
CODEGEN_TIME = _add("torch.compile.time.codegen", "double", "Seconds in Inductor's code generation.")
KERNEL_WAIT_TIME = _add("torch.compile.time.kernel_wait", "double", "Seconds spent waiting for Triton or C++ builds.")
RESTART_TIME = _add("torch.compile.time.before_restart", "double", "Seconds of tracing that restarts threw away.")
CURRENT_STEP = _add("torch.compile.current_step", "string", "On an interrupted or long compile: the step that it is in.")
COMPILE_WAIT = _add("torch.compile_wait", "span", "A wait for Dynamo's lock, linked to the compile that released it last.")
WAITED_FOR = _add("torch.compile_wait.function", "string", "The function of that compile.")
BREAK_PLACES = _add("torch.compile.graph_breaks", "string[]", "`file:line` of each place where this compile's graph broke, with those that an earlier compile reported.")
REPEATS = _add("torch.compile.repeats", "int", "On a slow compile: how often most of its graph is the same code, in an unrolled loop or in identical blocks.")
REPEATED_LOOP = _add("torch.compile.repeats.loop", "string", "`file:line` of that loop.")
REPEATED_BLOCK = _add("torch.compile.repeats.block", "string", "The class of those blocks.")
TEMPORARY_CACHE = _add("torch.compile.temporary_cache", "string", "The folder of Inductor's cache, if that is the default one, under the temporary folder, and held no graph when the process first compiled.")
NOT_COMPILED = _add("torch.not_compiled", "span", "Something was given to torch.compile at `torch.compile.call_site`, and no compiled code of it ran. It is sent when the program ends, or after 100 steps without any compile. It may have a `torch.compile.fix`.")
SKIPPED = _add("torch.skipped_function", "span", "A count of the calls of a function that Dynamo skips for good. Sent at each flush and each tenfold growth.")
EAGER_CALLS = _add("torch.skipped_function.eager_calls", "int", "Its calls so far, after the one in which it was skipped.")

_section("CUDA graphs and autotuning")
GRAPH_RECORDING = _add("torch.cuda_graph.recording", "int", "On a compile of kind `cuda_graph`: 1 for the first recording of this compiled graph, 2 for the next, and so on.")
GRAPH_SKIP = _add("torch.cuda_graph.skip_reason", "string", "On a compile: why torch runs its graph without CUDA graphs.")
GRAPH_SKIP_LOCATION = _add("torch.cuda_graph.skip_location", "string", "`file:line` of the operator that is the reason, where torch says.")
GRAPH_FIX = _add("torch.cuda_graph.fix", "string", "What to change, where that is known.")
CAPTURED_STEP = _add("torch.captured_step", "span", "An optimizer stepped inside a graph capture, and no step has been seen since.")
TUNED_KERNEL = _add("torch.autotune.kernel", "string", "On a compile of kind `autotune`: the kernel.")

_section("Events on compiles")
CAUSE_EVENT = _add("torch.compile.change", "event", "One for each cause of a recompile, with its own `torch.compile.cause_variable`, `.cause_detail` and `.cause_location`.")
CAUSE_ASPECT = _add("torch.compile.change.aspect", "string", "What changed, such as `size`, `rank`, `dtype`, `value`, `length` or `mode`.")
CAUSE_ROLE = _add("torch.compile.change.role", "string", "Whose the variable is: `argument` (of your own call), `library_argument`, `attribute`, `parameter`, `instance` (it differs between instances), `state` (the function writes it), `optimizer` or `unknown`.")
CAUSE_DIMENSION = _add("torch.compile.change.dimension", "int", "Of a size or a stride.")
CAUSE_OLD = _add("torch.compile.change.old", "string", "What it was.", private=True)
CAUSE_NEW = _add("torch.compile.change.new", "string", "What it is now.", private=True)
REMEDY = _add("torch.compile.remedy", "string", "On a change or a graph break: the kind of fix, such as `mark`, `setting`, `tensor` or `warm_up`.")
REMEDY_SUBJECT = _add("torch.compile.remedy.subject", "string", "The code, variable or line that the fix is about.")
SETTING = _add("torch.compile.remedy.setting", "string", "A setting of torch's that has the fix's effect, and that `torch-otel tune` tries.")
SETTING_VALUE = _add("torch.compile.remedy.value", "string", "Its value.")
GRAPH_BREAK = _add("torch.graph_break", "event", "One for each place where the graph broke, with `code.file.path` and `code.line.number`.")
BREAK_TYPE = _add("torch.graph_break.type", "string", "Torch's name for this kind of break.")
BREAK_SUBJECT = _add("torch.graph_break.subject", "string", "What broke the graph, such as `print` or `.item()`, where torch's message tells.")
BREAK_HINT = _add("torch.graph_break.hint", "string", "Torch's first hint.", private=True)
BREAK_EXPLANATION = _add("torch.graph_break.explanation", "string", "Torch's explanation.", private=True)
CACHE = _add("torch.compile.cache", "event", "One lookup in a compile cache.")
CACHE_NAME = _add("torch.compile.cache.name", "string", "`fx_graph`, `aot_autograd`, `pgo` or `precompile`.")
CACHE_RESULT = _add("torch.compile.cache.result", "string", "`hit`, `miss` or `bypass`.")
CACHE_KEY = _add("torch.compile.cache.key", "string", "The key.")
CACHE_SAVED = _add("torch.compile.cache.time_saved", "double", "Seconds that a hit saved, as torch recorded them.")
CACHE_TAKEN = _add("torch.compile.cache.time_taken", "double", "Seconds that a miss cost.")
CACHE_BYPASS = _add("torch.compile.cache.bypass_reason", "string", "Why the cache was not used.", private=True)
CACHE_BYPASS_SETTING = _add("torch.compile.cache.bypass_setting", "string", "The setting that caused the bypass, where one did.")
CACHE_PARTS = _add("torch.compile.cache.key_parts", "string[]", "`part=digest` for each part of the key.")
GUARD_FAILURES = _add("torch.compile.guard_failures", "event", "Why each of the other cache entries did not match.")
FAILURE_REASONS = _add("torch.guards.failures", "string[]", "One line for each entry.")
DYNAMIC = _add("torch.compile.dynamic_shape", "event", "Dynamo made a size or a number dynamic.")
DYNAMIC_VARIABLE = _add("torch.dynamic_shape.variable", "string", "The variable.")
DYNAMIC_DIMENSION = _add("torch.dynamic_shape.dimension", "string", "A dimension's index, `all` or `scalar`.")
DYNAMIC_OLD = _add("torch.dynamic_shape.old", "string", "What it was.", private=True)
DYNAMIC_NEW = _add("torch.dynamic_shape.new", "string", "What it is now.", private=True)

_section("Guards")
GUARDS = _add("torch.guards.evaluate", "span", "Guards that really ran during a compile.")
GUARDS_PHASE = _add("torch.guards.phase", "string", "`timing` for the new entry, `diagnosis` for the entries that failed.")
GUARDS_COUNT = _add("torch.guards.count", "int", "Checks in the entry, or checks that the diagnosis ran. Also on the compile.")
GUARDS_HOT = _add("torch.guards.latency.hot", "double", "Median seconds for one evaluation with warm CPU caches.")
GUARDS_COLD = _add("torch.guards.latency.cold", "double", "Torch's one reading, in seconds, after it flushes the CPU caches. A real model pays nearer this.")
GUARDS_BY_TYPE = _add("torch.guards.by_type", "string[]", "`TYPE=count`, largest first.")
GUARDS_BY_SOURCE = _add("torch.guards.by_source", "string[]", "`variable=count` for the variables that own the most checks.")
GUARDS_ON_MODULES = _add("torch.guards.module_count", "int", "Checks on submodules, parameters and buffers.")

_section("Compiled calls")
CALL = _add("torch.compiled_call", "span", "The root of a call that was made outside any span.")
LOOKUP = _add("torch.cache_lookup", "span", "Dynamo's search for an entry. At run time this is the guard evaluation.")
LOOKUP_RESULT = _add("torch.cache_lookup.result", "string", "`hit`, `miss` (a compile follows) or `eager` (the function runs uncompiled).")
REGION = _add("torch.compiled_region", "span", "One run of a cache entry, with its `torch.compile.id`. Regions nest across graph breaks.")
FX_KEYS = _add("torch.fx_graph.cache_key", "string[]", "The FX graph cache keys of the entry's forward graphs. Absent without Inductor.")
PREGRAPH = _add("torch.pregraph_bytecode", "span", "The bytecode that collects a graph's inputs.")
FOLDED = _add("torch.folded", "span", "Calls, ranges or compile steps past a limit. It runs from the first one's start to the last one's end.")
FOLDED_COUNT = _add("torch.folded.count", "int", "How many.")
FOLDED_TIME = _add("torch.folded.duration_ns", "int", "Their total time; for regions, self time.")
STALE_CODE = _add("torch.stale_code", "span", "The check that found stale compiled code.")
STALE = _add("torch.compile.stale", "event", "Compiled code ran after something that it had inlined was changed.")
STALE_KIND = _add("torch.compile.stale.kind", "string", "`method` or `hook`.")
STALE_TARGET = _add("torch.compile.stale.target", "string", "The method that was replaced, or the module that gained a hook.")

_section("Ranges and collectives")
RANGE_KIND = _add("torch.range.kind", "string", "On a `record_function` range, which keeps its name: `dataloader`, `ddp`, `fsdp`, `optimizer`, `collective` or `user`.")
RANGE_CUT = _add("torch.range.continues", "bool", "The range was still open when its step ended.")
COLLECTIVE = _add("torch.collective.operation", "string", "Such as `all_reduce`.")
COLLECTIVE_BACKEND = _add("torch.collective.backend", "string", "`gloo` and `mpi` ranges cover the wait for peers; those of `nccl`, `xccl`, `ucc` and the like end at the enqueue.")
COLLECTIVE_BYTES = _add("torch.collective.bytes", "int", "The larger of input and output.")
COLLECTIVE_GROUP = _add("torch.collective.group", "string", "The process group's name.")
COLLECTIVE_GROUP_SIZE = _add("torch.collective.group_size", "int", "Ranks in the group.")
COLLECTIVE_SEQUENCE = _add("torch.collective.sequence", "int", "The collective's number in its group.")
LAST_COLLECTIVE = _add("torch.collective.last", "string", "On an interrupted or long span: the last collective that this rank enqueued.")
COLLECTIVE_COUNT = _add("torch.collective.count", "int", "With it: how many this rank has enqueued.")

_section("Profiles")
PROFILE = _add("torch.profile", "span", "The root of profiler events that belong to no step or span.")
GPU_SUMMARY = _add("torch.gpu_summary", "span", "Holds the `torch.gpu.*` times of a live step, which has been sent by the time they are known.")
CATEGORY = _add("torch.kineto.category", "string", "On a profiler event, which keeps its name: `cpu_op`, `kernel`, `cuda_runtime` and so on.")
KINETO_COUNT = _add("torch.kineto.count", "int", "On a folded span: the events that it stands for.")
KINETO_TIME = _add("torch.kineto.duration_ns", "int", "On a folded span: their total time.")
SHAPES = _add("torch.kineto.input_shapes", "string", "Input sizes as the profiler wrote them.", private=True)
DEVICE = _add("torch.gpu.device", "int", "The device's index.")
STREAM = _add("torch.gpu.stream", "int", "The stream.")
LAUNCH_DELAY = _add("torch.gpu.launch_delay", "double", "Seconds from the start of the launch call to the start on the GPU.")
COPY_BYTES = _add("torch.gpu.bytes", "int", "Bytes copied or set.")
IDLE_EVENT = _add("torch.gpu.idle_time", "event", "Beside `torch.gpu.idle`: the gaps between GPU work that have one cause.")
IDLE_CAUSE = _add("torch.gpu.idle_time.cause", "string", "`input`, `compile`, `sync`, `launches` (short gaps between kernels), `stream` (work that was launched, and waited on the device), `host` or `unknown`.")
IDLE_ACTIVITY = _add("torch.gpu.idle_time.activity", "string", "The operator, range or call that the host was in.")
IDLE_LOCATION = _add("torch.gpu.idle_time.location", "string", "`file:line` of a sync. From an imported trace it needs `with_stack`, and is the line that the profiler gave the calling frame.")
KERNEL_EVENT = _add("torch.gpu.top_kernel", "event", "Beside `torch.gpu.busy`: one of the ten computing kernels with the most time. With `torch.compile.id` and `torch.fx_graph.cache_key` if compiled code launched it.")
KERNEL_NAME = _add("torch.gpu.kernel", "string", "Its name. On a `torch.gpu.communication` event, its operation where that is known.")
KERNEL_OPERATOR = _add("torch.gpu.operator", "string", "The operator that launched it.")
COMMUNICATION_EVENT = _add("torch.gpu.communication", "event", "Beside `torch.gpu.exposed_communication`: the part of it that one operation or kernel has.")
EVENT_SECONDS = _add("torch.gpu.seconds", "double", "On these three events: the total time.")
EVENT_COUNT = _add("torch.gpu.count", "int", "The gaps or kernels in it.")
EVENT_LONGEST = _add("torch.gpu.longest", "double", "Seconds of the longest.")

_section("On any span")
INTERRUPTED = _add(records.INTERRUPTED, "bool", "The process did not live to end the span. Its status is ERROR, and it ends when the death was noticed.")
SIGNAL = _add(records.SIGNAL, "string", "With it: the signal that killed the process, such as `SIGKILL`, if that could be read in time.")
UNFINISHED = _add("torch_otel.unfinished", "bool", "The span was still open at `uninstrument()` or at a clean exit, or where an imported log ends.")
ERROR_TYPE = _add("error.type", "string", "The exception's class, with status ERROR.")
ERROR_LOCATION = _add("torch.error.location", "string", "With it: `file:line` of the exception's innermost frame in the user's own code.")
OUT_OF_MEMORY = {name: _add(f"torch.out_of_memory.{name}", "int", f"With a device's out-of-memory error: the bytes that {what}.") for name, what in {"requested": "were asked for", "capacity": "the device has", "free": "were free on it", "allocated": "tensors held", "unused": "the allocator held, and no tensor used"}.items()}
THREAD = _add("thread.id", "int", "The operating system's thread id.")
EXCEPTION = _add("exception", "event", "An exception that left a `span()` or `step()`.")
EXCEPTION_TYPE = _add("exception.type", "string", "Its class.")
EXCEPTION_MESSAGE = _add("exception.message", "string", "Its message.", private=True)
EXCEPTION_STACK = _add("exception.stacktrace", "string", "Its traceback.", private=True)
RUNNING_FOR = _add("torch_otel.running_for", "double", "On the log record about a compile, step or collective that is still running: seconds so far.")
OPEN_SPAN = _add(records.OPEN_SPAN, "string", "On the record that is sent once such work is 1 s old, in case the courier is killed with the job: its name. Records of one time list all of it, and an empty name means none.")
PROCESS_STATE = _add(records.PROCESS_STATE, "string", "On log records in a run folder: `running`, and last `ended`, or `cut_short` if the process ran no exit hook. A dead process that is still `running` was killed with its courier.")
_add(records.STILL_OPEN, "span", "The same record as a child of that work, for a backend that takes no logs.")

_section("Resource")
SERVICE = _add("service.name", "string", "`service_name`, else the script's name.")
INSTANCE = _add("service.instance.id", "string", "Unique to the process. If you give one, each rank adds `-rankN` to it.")
PROCESS = _add("torch_otel.process.id", "string", "Unique to the process, where you have given the one above.")
RUN_ID = _add("torch.run.id", "string", "The same on all ranks of one launch. With an app's provider, this and the rank go on steps and compiles.")
RANK = _add("torch.distributed.rank", "int", "The global rank.")
LOCAL_RANK = _add("torch.distributed.local_rank", "int", "The rank on this host.")
STAGE = _add("torch.pipeline.stage", "string", "The rank's stages in `torch.distributed.pipelining`. Set it yourself for other pipelines; ranks are compared within a stage.")
WORLD_SIZE = _add("torch.distributed.world_size", "int", "The number of ranks.")
RESTART_COUNT = _add("torch.run.restart_count", "int", "Times that the launcher has restarted the job.")
LAUNCHER = _add("torch.run.launcher", "string", "`torchrun`, `slurm`, `openmpi`, `ray` or `kubernetes`.")
JOB = _add("torch.run.job", "string", "The scheduler's id or name for the job.")
HOST = _add("host.name", "string", "The host.")
PID = _add("process.pid", "int", "The process.")
POD = _add("k8s.pod.name", "string", "The pod: `POD_NAME`, or else the host's name if Kubernetes generated that.")
CPUS = _add("torch.process.cpus", "int", "How many CPUs the process could use when it began: those that it may run on, or its container's quota, rounded up, if that is less.")
PYTHON_VERSION = _add("process.runtime.version", "string", "Python's version.")
TORCH_VERSION = _add("torch.version", "string", "Torch's version.")
ACCELERATOR = _add("torch.accelerator", "string", "`cuda`, `xpu` or another, once the job has initialised it.")
STEP_CLOCK = _add("torch.step.clock", "string", "On an accelerator: `device`, or `host` if steps could not be timed there.")
GPU_MODEL = _add("torch.gpu.model", "string", "The model of the GPU in use.")
GPU_UUID = _add("torch.gpu.uuid", "string", "Its UUID as DCGM spells it.")
GPU_CAPACITY = _add("torch.gpu.capacity", "int", "Its memory, in bytes.")
IMPORTED_FROM = _add("torch_otel.imported_from", "string", "The name of an imported file.")
_add(records.FORMAT_ATTRIBUTE, "int", "In run folders: the version of their format.")

CALL_BOUNDS = tuple(2**k / 1e6 for k in range(18))
STEP_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
UNNAMED = "(unnamed)"  # for a span whose name is empty, which some backends refuse
WHERE = "torch_otel.where"
_COMPILE_LABELS = (KIND, OUTCOME, CAUSE, AFTER_WARMUP)

COMPILES = _metric("torch.compile.count", "counter", "{compile}", "Root compiles. The cause is `none` unless it is a recompile, or of kind `cuda_graph` or `autotune`, which is then its cause too.", *_COMPILE_LABELS)
COMPILE_TIME = _metric("torch.compile.time", "counter", "s", "Time in root compiles.", *_COMPILE_LABELS)
COMPILE_WAIT_TIME = _metric("torch.compile_wait.time", "counter", "s", "Time spent waiting for other threads' compiles.")
SKIPPED_CALLS = _metric("torch.skipped_function.calls", "counter", "{call}", "Eager calls of functions that Dynamo skips for good.", FUNCTION)
COMPILES_ACTIVE = _metric("torch.compile.active", "gauge", "{compile}", "Compiles that have been running for more than 3 s. Sent by the courier as it changes.")
WARM = _metric("torch.compile.warm", "gauge", "{process}", "1 once `mark_warm()` has been called, and 0 from the first compile until then.")
COMPILES_LEFT = _metric(HEADROOM, "gauge", "{compile}", "Further compiles of a function that torch will allow. Only detail ranks send it.", FUNCTION)
CACHE_LOOKUPS = _metric("torch.compile.cache.lookups", "counter", "{lookup}", "Lookups in compile caches.", CACHE_NAME, CACHE_RESULT)
GRAPH_BREAKS = _metric("torch.graph_break.count", "counter", "{break}", "Graph breaks met while compiling.")
STALE_FINDS = _metric("torch.compile.stale.count", "counter", "{change}", "Changes that compiled code missed.")
LOOKUPS = _metric("torch.cache_lookup.calls", "counter", "{lookup}", "Dynamo's cache lookups.", LOOKUP_RESULT, FUNCTION)
LOOKUP_DURATION = _metric("torch.cache_lookup.duration", "histogram", "s", "Time of each lookup that hit or ran eagerly.", FUNCTION, bounds=CALL_BOUNDS)
PREGRAPH_DURATION = _metric("torch.pregraph_bytecode.duration", "histogram", "s", "Time of each run of pre-graph bytecode.", FUNCTION, bounds=CALL_BOUNDS)
REGION_CALLS = _metric("torch.compiled_region.calls", "counter", "{call}", "Runs of compiled regions.", FUNCTION)
REGION_TIME = _metric("torch.compiled_region.time", "counter", "s", "Host time in regions, less nested regions and compiles.", FUNCTION)
STEP_DURATION = _metric("torch.step.duration", "histogram", "s", "Time of each step.", bounds=STEP_BOUNDS)
STEP_SECONDS = _metric(STEP_TIME, "counter", "s", "Time of all steps by category, with `work` for the rest.", "category")
PHASE_SECONDS = _metric("torch.step.phase.time", "counter", "s", "The `work` of all steps as `forward`, `backward`, `optimizer` and `other`: in the device's time where backward runs on one, and else divided by stack samples. Sent by the courier.", "phase")
HOST_WORK = _metric("torch.host_work.time", "counter", "s", "Sampled time in Python code that cannot be a wait for a peer or a device, other than input. Sent by the courier.")
TOKENS = _metric(STEP_TOKENS, "counter", "{token}", "The sum of what was given to `step(tokens=)`.")
STARTUP_SECONDS = _metric("torch.startup.time", "gauge", "s", "The time before the first step, by the parts that `torch.startup` has. Sent by the courier.", "part")
BETWEEN_STEPS = _metric("torch.between_steps.time", "counter", "s", "Time between one `step()` and the next by category, with `unknown` for the rest.", "category")
SLOW_STEPS = _metric("torch.step.slow.count", "counter", "{step}", "Slow steps, exported or not.", "reason")
STALLED = _metric("torch.stall.active", "gauge", "{stall}", "1 while the process makes no progress. Outside a step, `other` is `between_steps` and `unclear` is `unclear_between_steps`. Sent by the courier as it changes.", STALL_ACTIVITY)
STUCK_REQUESTS = _metric("torch.stuck_request.active", "gauge", "{request}", "Requests that are stuck while their process is not.")
STALLED_RANKS = _metric("torch.stall.world_size", "gauge", "{rank}", "During a stall: the number of ranks, so that an alert can tell whether all have stopped.")
STALLED_STACK = _metric("torch.stall.stack", "gauge", "{digest}", "During a stall: a number that is equal on ranks with the same stack. It is 0 if that is not known.")
STALLED_AFTER = _metric("torch.stall.collectives", "gauge", "{collective}", "During a stall: how many collectives the rank has enqueued. It is 0 if the last was a send or a receive.")
STALLED_ON = _metric("torch.stall.awaited_collective", "gauge", "{collective}", "During a stall: the number of the rank's oldest collective in flight, if all members finish that kind together.", COLLECTIVE_GROUP)
STALLED_PAST = _metric("torch.stall.finished_collective", "gauge", "{collective}", "During a stall: the number of the last collective that the rank finished.", COLLECTIVE_GROUP)
MEMORY_USED = _metric("torch.memory.used", "gauge", "By", "Memory of the `job` and of its DataLoader `workers` that no file backs. Sent by the courier.", "process")
MEMORY_ALLOWED = _metric(MEMORY_LIMIT, "gauge", "By", "What the job's cgroup allows, or else what its host has. Sent by the courier.")
MEMORY_AVAILABLE = _metric(MEMORY_LEFT, "gauge", "By", "The part of that which is free, or can be freed. Sent by the courier.")
MEMORY_KILLED = _metric(MEMORY_KILLS, "counter", "{process}", "Processes of its cgroup that the kernel has killed for memory. Sent by the courier.")
MEMORY_ALLOCATED = _metric("torch.cuda.memory.allocated", "gauge", "By", "Memory in tensors, once an accelerator is in use.", DEVICE)
MEMORY_RESERVED = _metric("torch.cuda.memory.reserved", "gauge", "By", "Memory that the caching allocator holds.", DEVICE)
MISSING = _metric("torch_otel.missing", "gauge", "{feature}", "1 for each thing that this process cannot measure: `collectives`, `device_time`, `lookup_time` and `ranges` without our C++ extension, and `lines` where stacks cannot be sampled.", "feature")
ERRORS = _metric("torch_otel.errors", "counter", "{error}", "Exceptions caught in torch-otel's own code.", WHERE)
DROPPED = records.DROPPED_INSTRUMENT
METRICS[DROPPED] = (records.DROP_REASON, records.DROP_SIGNAL)
# fmt: on

PRIVATE = frozenset(entry.name for section in SECTIONS.values() for entry in section if entry.private)  # fmt: skip
# These can quote the program, so credentials are masked in them.
QUOTING = PRIVATE | {
    CAUSE_DETAIL,
    CAUSE_VARIABLE,
    FIX,
    REMEDY_SUBJECT,
    SETTING_VALUE,
    FAILURE_REASONS,
    SKIP_REASON,
    BREAK_TYPE,
}
# Between requests, the ranks of a sharded server wait in one of these to be given the next.
HAND_OUT_WORK = ("broadcast", "scatter", "recv", "recvAnySource")
MAIN_THREAD, WORKER = 0, -1  # see `SAMPLES_OF`
UNKNOWN_FUNCTION = "unknown"
ROUTE_BUCKET_RATIO = 1.02
LEAST_HANG = 5.0  # seconds

ON_SPANS = (RUN_ID, RANK, WORLD_SIZE)  # where an app's provider has a resource of its own
