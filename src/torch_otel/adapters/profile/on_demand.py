"""How `torch-otel profile` reaches a running job: files in a folder that only its owner can use."""

import json
import os
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

from torch_otel_exporters import job_signals
from torch_otel_exporters.children import is_alive
from torch_otel_exporters.folders import make_private_folder, private_temp_folder

_ABANDONED_AFTER = 300


class Job(NamedTuple):
    """A running job, as the command line finds it."""

    pid: int
    run_id: str
    rank: int | None
    folder: Path


def _root() -> Path:
    return Path(private_temp_folder(), "jobs", os.uname().nodename)


def _write(path: Path, content: dict[str, Any]) -> None:
    partial = path.with_suffix(".tmp")
    partial.write_text(json.dumps(content))
    partial.replace(path)


def _take(path: Path) -> dict[str, Any] | None:
    try:
        text = path.read_text()
        path.unlink()
        content = json.loads(text)
    except (OSError, ValueError):
        job_signals.reraise_if_from_handler()
        return None
    return content if isinstance(content, dict) else None


class Mailbox:
    """The job's side: a folder named for its pid, which it looks into once a second."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self.folder = _root() / str(os.getpid())
        self._request = str(self.folder / "request.json")
        self._is_open = False

    def open(self, run_id: str, rank: int | None) -> None:
        with job_signals.suppress(OSError):  # a read-only machine has no windows on demand
            make_private_folder(str(self.folder))
            _write(self.folder / "job.json", {"run_id": run_id, "rank": rank})
            self._is_open = True
            _remove_abandoned_folders()

    def take_request(self) -> dict[str, Any] | None:
        if self._is_open and job_signals.exists(self._request):
            return _take(Path(self._request))
        return None

    def reply(self, started: bool, message: str) -> None:
        with job_signals.suppress(OSError):
            _write(self.folder / "reply.json", {"started": started, "message": message})

    def close(self) -> None:
        """Windows that are still being converted keep the folder; the converter removes it."""
        self._is_open = False
        for name in ("job.json", "request.json", "reply.json"):
            with job_signals.suppress(OSError):
                (self.folder / name).unlink()
        with job_signals.suppress(OSError):
            self.folder.rmdir()


def _remove_abandoned_folders() -> None:
    """Remove what killed jobs left behind."""
    for folder in _root().iterdir():
        with job_signals.suppress(OSError, ValueError):
            is_old = time.time() - folder.stat().st_mtime > _ABANDONED_AFTER
            if is_old and not is_alive(int(folder.name)):
                shutil.rmtree(folder)


def running_jobs() -> list[Job]:
    make_private_folder(str(_root()))
    jobs = []
    for folder in _root().iterdir():
        with job_signals.suppress(OSError, ValueError, KeyError):
            about = json.loads((folder / "job.json").read_text())
            if is_alive(int(folder.name)):
                jobs.append(Job(int(folder.name), about["run_id"], about["rank"], folder))
    return sorted(jobs)


def send_request(job: Job, steps: int, seconds: float) -> None:
    (job.folder / "reply.json").unlink(missing_ok=True)
    _write(job.folder / "request.json", {"steps": steps, "seconds": seconds})


def take_reply(job: Job) -> dict[str, Any] | None:
    return _take(job.folder / "reply.json")
