"""What `torch-otel run` tells the processes below it, and what they leave for it to read."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from torch_otel_exporters import job_signals
from torch_otel_exporters.folders import folder_name, private_temp_folder

VARIABLE, RANK_HOLDER = "TORCH_OTEL_LAUNCH", "TORCH_OTEL_LAUNCH_RANK"
TRIAL = "TORCH_OTEL_LAUNCH_TRIAL"  # It names the folder of a trial of `tune`.
TRIAL_FILE = "trial.json"  # This file in that folder holds the trial's plan.
# autostart/on_path/sitecustomize.py spells this name too, since it cannot import this module.
MARKS = "TORCH_OTEL_LAUNCH_MARKS"
# How far a process got.
PYTHON, LAUNCHER, DISABLED, RECORDED = "python", "launcher", "disabled", "recorded"
# Rank, local rank and world size. Torchrun, Ray Train and Kubeflow all set the first three.
RANK_VARIABLES = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
    ("JOB_COMPLETION_INDEX", "LOCAL_RANK", "WORLD_SIZE"),
)


class Launch(NamedTuple):
    """One use of the command."""

    name: str
    run_id: str  # empty if the command is itself one rank of a launcher's
    folder: str  # the working directory

    @property
    def marks(self) -> str:
        """A folder on the command's own host, which is there until a process has been recorded."""
        return os.path.join(private_temp_folder(), "launches", folder_name(self.name))


def mark(progress: str) -> None:
    """Tell the command how far this process got."""
    if folder := os.environ.get(MARKS):
        with job_signals.suppress(OSError):
            os.close(os.open(os.path.join(folder, progress), os.O_CREAT, 0o600))


def current(variables: Mapping[str, str]) -> Launch | None:
    fields = variables.get(VARIABLE, "").split(":", 2)
    return Launch(*fields) if len(fields) == len(Launch._fields) else None


def _ranks(variables: Mapping[str, str]) -> str:
    names = ("LOCAL_RANK", *(rank for rank, _, _ in RANK_VARIABLES))
    return ",".join(variables.get(name, "") for name in names)


def is_one_of_several(variables: Mapping[str, str]) -> bool:
    sizes = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
    has_peers = any(variables.get(name, "1") != "1" for name in sizes)
    return has_peers or "JOB_COMPLETION_INDEX" in variables


def claim_rank(run_id: str) -> None:
    """Programs that this one starts inherit its rank's variables, and are not that rank."""
    os.environ[RANK_HOLDER] = f"{os.getpid()} {_ranks(os.environ)} {run_id}"


def release_rank() -> None:
    if os.environ.get(RANK_HOLDER, "").partition(" ")[0] == str(os.getpid()):
        del os.environ[RANK_HOLDER]


def run_of_starting_rank(variables: Mapping[str, str]) -> str | None:
    """The run's id, if this process has only inherited the variables of a rank that started it."""
    pid, _, rest = variables.get(RANK_HOLDER, "").partition(" ")
    ranks, _, run_id = rest.partition(" ")
    return run_id if ranks == _ranks(variables) and pid != str(os.getpid()) else None
