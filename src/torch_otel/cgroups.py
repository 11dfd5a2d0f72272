"""The control groups in which Linux limits a process, as it does in a container."""

import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from torch_otel_exporters import job_signals

_MEMBERSHIP = r"(?m)^\d+:([^:]*):(.*)$"  # the controllers, and the group's path
_MOUNT = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"


class Groups(NamedTuple):
    """The groups of one controller, such as `memory`, that hold a process."""

    version: int
    folders: list[Path]  # the process's own first, and then those around it


def text_of(path: Path) -> str:
    """A file that this kernel lacks, or that we may not read, is empty."""
    with job_signals.suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def groups_of(process: Path, controller: str) -> Groups:
    """`process` is the process's folder in /proc."""
    memberships = re.findall(_MEMBERSHIP, text_of(process / "cgroup"))
    paths = {name: path for names, path in memberships for name in names.split(",")}
    version, path = (1, paths[controller]) if controller in paths else (2, paths.get(""))
    folders = []
    mounts = re.findall(_MOUNT, text_of(process / "mountinfo"))
    for root, mounted_at, file_system, options in mounts:
        has_controller = file_system == "cgroup" and controller in options.split(",")
        is_ours = has_controller if version == 1 else file_system == "cgroup2"
        if is_ours and path and Path(path).is_relative_to(root):
            own = Path(path).relative_to(root)
            folders = [Path(mounted_at, group) for group in (own, *own.parents)]
    return Groups(version, folders)


def usable_cpus(process: Path = Path("/proc/self")) -> int:
    """The CPUs that this process may run on, or fewer if a quota allows it less time than theirs."""
    version, folders = groups_of(process, "cpu")
    names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
    counts = [len(os.sched_getaffinity(0))]
    for folder in folders:
        limits = " ".join(text_of(folder / name).strip() for name in names)
        # A group with no quota has "max" or -1 in its place.
        if found := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", limits):
            counts.append(math.ceil(int(found[1]) / int(found[2])))
    return min(counts)
