"""Who this process is: its run, its rank and its host."""

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from opentelemetry import trace

from torch_otel_exporters import children, job_signals
from torch_otel_exporters.folders import new_run_id
from torch_otel_exporters.journal import Journal
from torch_otel_exporters.records import Attributes, Link

from ... import launch, schema
from ..._torch import store

Variables = Mapping[str, str]
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_GENERATED_NAME = re.compile(r"[a-z0-9-]+-[bcdfghjklmnpqrstvwxz2456789]{5}")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC in linux/sched.h
_LAUNCHERS = (
    ("TORCHELASTIC_RUN_ID", "torchrun"),
    ("OMPI_COMM_WORLD_RANK", "openmpi"),
    ("RAY_JOB_ID", "ray"),
    ("SLURM_JOB_ID", "slurm"),
    ("KUBERNETES_SERVICE_HOST", "kubernetes"),
)


class Identity(NamedTuple):
    """A process's place in its job. None stands for what is not known."""

    run_id: str
    is_shared: bool  # whether other ranks would arrive at the same run id
    restart_count: int
    launcher: str | None
    job: str | None
    pod: str | None
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    start_id: str = ""  # tells apart the jobs of one run, such as two trials, in their trace ids

    @property
    def is_distributed(self) -> bool:
        return (self.world_size or 0) > 1 or (self.rank or 0) > 0

    def attributes(self) -> Attributes:
        values = {
            schema.RUN_ID: self.run_id,
            schema.RANK: self.rank,
            schema.LOCAL_RANK: self.local_rank,
            schema.WORLD_SIZE: self.world_size,
            schema.RESTART_COUNT: self.restart_count if self.launcher else None,
            schema.LAUNCHER: self.launcher,
            schema.JOB: self.job,
            schema.POD: self.pod,
        }
        return {key: value for key, value in values.items() if value is not None}


def _number(variables: Variables, name: str) -> int | None:
    text = variables.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _first(variables: Variables, *names: str) -> str | None:
    return next((variables[name] for name in names if variables.get(name)), None)


def _pod(variables: Variables) -> str | None:
    """The host's name is not the pod's in an indexed job, or on the node's own network."""
    host = variables.get("HOSTNAME", "")
    return variables.get("POD_NAME") or (host if _GENERATED_NAME.fullmatch(host) else None)


def inherited_run_id(variables: Variables) -> str | None:
    """That of the rank that started this program, or of the parent of a multiprocessing child."""
    if run_id := launch.run_of_starting_rank(variables):
        return run_id
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = (
        multiprocessing and multiprocessing.parent_process() and not launch.current(variables)
    )
    if (journal := Journal.of_parent() if is_child else None) is None:
        return None
    run_id = journal.run_id
    journal.close()
    return run_id


def _rank_variables(variables: Variables) -> tuple[str, ...]:
    names = next((n for n in launch.RANK_VARIABLES if _number(variables, n[0]) is not None), ())
    # A batch script and salloc's shell have these too, but are in no step, or in a huge one.
    if names[:1] == ("SLURM_PROCID",) and _number(variables, "SLURM_STEP_ID") is None:
        return ()
    return () if launch.run_of_starting_rank(variables) else names


def detect(run_id: str | None, variables: Variables) -> Identity:
    """From the launcher's variables. `run_id` is the user's own choice, if there is one."""
    in_a_pod = "KUBERNETES_SERVICE_HOST" in variables
    started = launch.current(variables)
    names = _rank_variables(variables) or ("", "", "")
    rank, local_rank, world_size = (_number(variables, name) for name in names)
    identity = Identity(
        run_id or (started and started.run_id) or new_run_id(),
        bool(run_id or (started and started.run_id)),
        _number(variables, "TORCHELASTIC_RESTART_COUNT") or 0,
        next((name for key, name in _LAUNCHERS if key in variables), None),
        _first(variables, "SLURM_JOB_ID", "RAY_JOB_ID", "JOB_NAME", "JOB_UID"),
        _pod(variables) if in_a_pod else None,
        rank,
        local_rank,
        world_size,
    )
    agreed = _ask_torchrun(identity, variables) if identity.rank is not None else None
    requeues = _number(variables, "SLURM_RESTART_COUNT") or 0
    identity = identity._replace(restart_count=(agreed or identity).restart_count + requeues)
    if run_id is not None:
        return identity
    shared = _launch_id(agreed, variables) if identity.is_distributed else None
    if started and started.run_id:  # one command may start many jobs
        start_id = agreed.start_id if agreed else shared or _parent_id() or new_run_id()
        return identity._replace(run_id=(agreed or identity).run_id, start_id=start_id)
    shared = shared or _parent_id()
    return identity._replace(run_id=shared or identity.run_id, is_shared=bool(shared))


def _ask_torchrun(identity: Identity, variables: Variables) -> Identity | None:
    """The run id and the attempt that all ranks get, if torchrun's agents share a store with them."""
    port = _number(variables, "MASTER_PORT")
    if variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or not port:
        return None
    host = variables.get("MASTER_ADDR", "localhost")
    with job_signals.suppress(*store.FAILURES), store.connected(host, port) as agree:
        run_id = agree("torch_otel/run", identity.run_id)
        start_id = agree("torch_otel/start", new_run_id())
        return identity._replace(
            run_id=run_id, start_id=start_id, restart_count=_attempt(identity, agree)
        )
    return None


def _attempt(identity: Identity, agree: store.Agree) -> int:
    """The first attempt of this size in which no other worker was this rank.

    Each agent counts only the restarts that its own workers caused, so its count is just a floor.
    """
    worker, size = f"{os.uname().nodename} {os.getsid(0)}", str(identity.world_size)
    attempt = identity.restart_count
    while True:
        if (
            agree(f"torch_otel/{attempt}/size", size) == size
            and agree(f"torch_otel/{attempt}/rank{identity.rank}", worker) == worker
        ):
            return attempt
        attempt += 1


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _launch_id(by_torchrun: Identity | None, variables: Variables) -> str | None:
    """An id that every rank of this launch arrives at, and that no other launch does."""
    if _UUID.fullmatch(variables.get("TORCHELASTIC_RUN_ID", "")):
        return variables["TORCHELASTIC_RUN_ID"]
    # One Slurm step or pod can run torchrun twice, so under torchrun its store comes first.
    if by_torchrun:
        return by_torchrun.run_id
    mpi = ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "OMPI_MCA_ess_base_jobid")
    if "OMPI_COMM_WORLD_RANK" in variables and _first(variables, *mpi):
        return f"mpi-{_digest(repr([variables.get(name) for name in mpi]))}"
    if variables.get("RAY_JOB_ID"):
        # Job ids start again in each cluster, whose session folder has a unique name.
        session = re.search(r"session_[\d_-]+", " ".join(sys.orig_argv))
        return f"ray-{variables['RAY_JOB_ID']}-{_digest(session[0])}" if session else None
    if variables.get("SLURM_JOB_ID") and variables.get("SLURM_STEP_ID"):
        return f"slurm-{variables['SLURM_JOB_ID']}.{variables['SLURM_STEP_ID']}"
    return variables.get("JOB_UID") or None


def _parent_id() -> str | None:
    """For `torch.multiprocessing.spawn` and a server's workers: their parent, this time that it ran."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = multiprocessing and (multiprocessing.parent_process() or is_importing_main())
    if not (is_child or _is_a_fork_of_its_parent()):
        return None
    if started := children.stat_field(os.getppid(), children.START_TIME):
        return f"spawn-{_digest(f'{os.uname().nodename} {os.getppid()} {started}')}"
    return None


def _is_a_fork_of_its_parent() -> bool:
    """As gunicorn's workers are. A daemon's parent has gone, and its new one is another program."""
    flags = int(children.stat_field("self", children.FLAGS) or 0)
    with job_signals.suppress(OSError):
        own, parents = (os.readlink(f"/proc/{pid}/exe") for pid in ("self", os.getppid()))
        return bool(flags & _FORKED_WITHOUT_EXEC) and own == parents
    return False


def is_pool_worker() -> bool:
    """Such a process is commonly ended by a signal once its work is done."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.current_process().daemon)


def is_importing_main() -> bool:
    """True while a spawned child runs the top of its parent's script."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(
        multiprocessing and getattr(multiprocessing.current_process(), "_inheriting", False)
    )


def parse_traceparent(text: str) -> tuple[Link, ...]:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    extracted = TraceContextTextMapPropagator().extract({"traceparent": text})
    found = trace.get_current_span(extracted).get_span_context()
    if not found.is_valid:
        raise ValueError("must be a W3C traceparent")
    return (Link.to(found),)
