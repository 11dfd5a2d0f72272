"""How much memory a process may still take, from its cgroup and its host."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from ..cgroups import groups_of, text_of


class Room(NamedTuple):
    """In bytes."""

    limit: int
    left: int


class _Files(NamedTuple):
    """What one version of cgroups calls each thing."""

    limit: str
    usage: str
    kills: str
    prefix: str  # of the entries in memory.stat that include the groups below


_VERSIONS = {
    1: _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_"),
    2: _Files("memory.max", "memory.current", "memory.events", ""),
}


def numbers_in(path: Path) -> dict[str, int]:
    """From a file of the kernel's that has a name and a number on each line."""
    return {
        name: int(number) for name, number in re.findall(r"^(\w+):?\s+(\d+)", text_of(path), re.M)
    }


class MemoryLimits:
    def __init__(self, pid: int, proc: Path = Path("/proc")) -> None:
        version, self._groups = groups_of(proc / str(pid), "memory")
        self._proc, self._files = proc, _VERSIONS[version]

    def room(self) -> Room | None:
        """Under the limit that will be reached first. Cached files can be freed, so they are room."""
        host = numbers_in(self._proc / "meminfo")
        rooms = (
            [Room(host["MemTotal"] << 10, host["MemAvailable"] << 10)]
            if "MemAvailable" in host
            else []
        )
        for group in self._groups:
            with contextlib.suppress(ValueError):  # "max", or no such file
                limit = int(text_of(group / self._files.limit))
                if not rooms or limit < rooms[0].limit:
                    stat = numbers_in(group / "memory.stat")
                    files = (
                        stat.get(f"{self._files.prefix}{kind}_file", 0)
                        for kind in ("active", "inactive")
                    )
                    used = int(text_of(group / self._files.usage)) - sum(files)
                    rooms.append(Room(limit, max(0, limit - used)))
        return min(rooms, key=lambda room: room.left, default=None)

    def kills(self) -> int:
        return (
            numbers_in(self._groups[0] / self._files.kills).get("oom_kill", 0)
            if self._groups
            else 0
        )
