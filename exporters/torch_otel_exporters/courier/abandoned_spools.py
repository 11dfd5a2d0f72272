"""Bounds the spools that earlier jobs left on this machine, and that nobody has sent."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..records import TRACES
from ..settings import MEGABYTE
from .spool import FILE_NAME, size_on_disk

ROOM = 4  # Abandoned spools may take this many times the limit of one process's spool.


class _Abandoned(NamedTuple):
    last_written: float
    folder: Path
    size: int


@contextlib.contextmanager
def _unused(folder: Path) -> Iterator[list[Path]]:
    """The spool's files, with its lock held. Raises OSError if a courier or `send` has that."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield [file for file in folder.iterdir() if FILE_NAME.fullmatch(file.name)]
    finally:
        os.close(descriptor)


def _find(root: Path) -> Iterator[_Abandoned]:
    for folder in root.glob("*/*"):
        with contextlib.suppress(OSError), _unused(folder) as files:
            if facts := [file.stat() for file in files]:
                size = sum(size_on_disk(file.st_size) for file in facts)
                yield _Abandoned(max(file.st_mtime for file in facts), folder, size)


def _delete(folder: Path) -> int:
    """Returns the number of spans that were in it."""
    with _unused(folder) as files:
        names = filter(None, (FILE_NAME.fullmatch(file.name) for file in files))
        spans = sum(int(name[3]) for name in names if name[2] == TRACES)
        for file in files:
            file.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()
        folder.parent.rmdir()
    return spans


def prune(own_folder: str, own_limit: int, tell: Callable[[str], None]) -> None:
    """Delete the oldest of the spools beside this one, until the rest fit."""
    root, limit = Path(own_folder).parents[1], ROOM * own_limit
    spools = sorted(spool for spool in _find(root) if spool.folder != Path(own_folder))
    excess = sum(spool.size for spool in spools) - limit
    spans, runs = 0, list[str]()
    for spool in spools:
        if excess > 0:
            with contextlib.suppress(OSError):
                spans += _delete(spool.folder)
                runs.append(spool.folder.parent.name)
            excess -= spool.size
    if runs := list(dict.fromkeys(runs)):
        named = ", ".join(runs[:5]) + (f" and {len(runs) - 5} more" if runs[5:] else "")
        tell(
            f"data that was never sent took more than {limit / MEGABYTE:g} MB in {root}, "
            f"so the oldest was deleted: {spans} spans, from {named}"
        )
