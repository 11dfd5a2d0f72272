"""Names a run's folders, and makes folders and files that only their owner can read."""

import os
import re
import time

from .job_signals import exists, suppress


def private_temp_folder() -> str:
    """This user's folder on the node's own disk; home is often a shared, slow file system."""
    return os.path.join(os.environ.get("TMPDIR") or "/tmp", f"torch-otel-{os.getuid()}")


def new_spool_folder(root: str | None, run_id: str) -> str:
    root = root or os.path.join(private_temp_folder(), "spool")
    name = f"{os.getpid()}-{os.urandom(3).hex()}"
    return os.path.abspath(os.path.join(root, folder_name(run_id), name))


def new_run_id() -> str:
    """An id that sorts by time and needs no change to be a folder's name."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def folder_name(run_id: str) -> str:
    """A run id as one harmless path component."""
    return re.sub(r"[^A-Za-z0-9._-]|^\.", "_", run_id)[:128]


def make_private_folder(path: str) -> None:
    """Create `path` and any missing parents for the owner alone."""
    shared = private_temp_folder()
    parent = os.path.dirname(path)
    if parent != path and parent and not exists(parent):
        make_private_folder(parent)
    if not exists(path):
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
    os.stat(path + os.sep)  # fails if something other than a folder has the name
    if (path + os.sep).startswith(shared + os.sep):
        # Anyone can create this name first in a shared temporary folder.
        found = os.lstat(shared)
        if found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise PermissionError(13, "it is not private to this user", shared)


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open()` that keeps new files from other users."""
    return os.open(path, flags, 0o600)
