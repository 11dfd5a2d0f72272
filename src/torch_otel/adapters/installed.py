"""The adapters of every session, in the order in which they are called."""

from ..core.services import Adapter
from .busy_thread import BusyThread
from .calls.adapter import Calls
from .compile.adapter import Compiles
from .device_time import DeviceTime
from .gpu_memory import GpuMemory
from .lifetime import Lifetime
from .optimizer_steps import OptimizerSteps
from .pause_sources import PauseSources
from .pipeline_stages import PipelineStages
from .profile.adapter import Profiles
from .ray_workers import RayWorkers
from .request_steps import RequestSteps
from .stack_access import StackAccess
from .stale_code import StaleCode
from .stall_notes import StallNotes
from .stuck_requests import StuckRequests

# A flush ends the automatic step, which DeviceTime must then wait for, and Calls count.
# RayWorkers notes the progress once that flush has begun the next step.
# Lifetime looks at the automatic step before a crash ends it.
ADAPTERS: list[type[Adapter]] = [
    Profiles,
    Lifetime,
    OptimizerSteps,
    RayWorkers,
    RequestSteps,
    DeviceTime,
    Compiles,
    StaleCode,
    Calls,
    GpuMemory,
    PauseSources,
    PipelineStages,
    BusyThread,
    StallNotes,
    StuckRequests,
    StackAccess,
]
