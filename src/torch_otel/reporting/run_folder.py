"""Finds and reads a run folder, or any other OTLP JSON."""

import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from torch_otel_exporters.courier import sign_of_life
from torch_otel_exporters.records import FORMAT_VERSION

from .. import schema
from ..importers.archives import PACKED_ENDING, Member, unpack
from ..importers.source import BadInput, Source
from .run import Run
from .run_builder import build_run, run_ids

_OURS = re.compile(rf"[a-z]+-(?P<process>.+)-\w+\.v\d+\.jsonl(?:{PACKED_ENDING})*")
_VERSION = re.compile(rf"\.v(\d+)\.jsonl(?:{PACKED_ENDING})*$")
_MAY_HOLD_A_RUN = re.compile(rf"[^.].*\.(?:jsonl.*|(?:json|tar)(?:{PACKED_ENDING})*|tgz|zip)")
_DEEPEST = 6
Warn = Callable[[str], object]


class _TooNew(BadInput):
    """A file in a later version of the format. It is never left out with a mere warning."""


def _files_by_folder(root: Path) -> dict[Path, list[Path]]:
    found = {}
    for folder, inner, names in os.walk(root, followlinks=True):
        is_deepest = len(Path(folder).relative_to(root).parts) >= _DEEPEST
        inner[:] = [] if is_deepest else [name for name in inner if not name.startswith(".")]
        files = [Path(folder, name) for name in sorted(names) if _MAY_HOLD_A_RUN.fullmatch(name)]
        if files := [file for file in files if file.is_file()]:
            found[Path(folder)] = files
    return found


def _first_run_ids(files: list[Path]) -> set[str]:
    """From the first request of the first file that has one, and of the last."""
    found: set[str] = set()
    for ordered in (files, reversed(files)):
        first = (next(requests_in(file, len), "") for file in ordered)
        with contextlib.suppress(BadInput):
            found |= next(filter(None, map(run_ids, first)), set())
    return found


def find_files(path: Path) -> list[Path]:
    """One file; or all files of the newest run in a folder, also if each node has a subfolder."""
    if not path.is_dir():
        if not path.exists():
            raise BadInput("there is no such folder or file")
        return [path]
    folders = _files_by_folder(path)
    # Where there are files of ours, another program's JSON files and archives lie only beside them.
    ours = {key: files for key, files in folders.items() if any(map(_is_ours, files))}
    if not folders:
        raise BadInput(
            "it holds no run (no *.json or *.jsonl files, packed or not, in it or below)"
        )
    choices = ours or folders
    newest = path if path in choices else max(choices, key=lambda key: _last_written(choices[key]))
    wanted = _first_run_ids(folders[newest]) if len(folders) > 1 else set()
    found = list(folders.pop(newest))
    for files in folders.values():
        found += files if wanted & _first_run_ids(files) else ()
    if ours:
        found = [file for file in found if _is_ours(file) or _may_belong(file)]
    return found


def _may_belong(file: Path) -> bool:
    """An archive that cannot be read may be a node's share, and must be named."""
    problems: list[str] = []
    first = next(requests_in(file, problems.append), "")
    return bool(run_ids(first) or (problems and file.suffix != ".json"))


def _is_ours(file: Path) -> bool:
    return ".jsonl" in file.name


def _last_written(files: list[Path]) -> float:
    return max(file.stat().st_mtime for file in files)


def _encoding(head: bytes) -> str:
    encoding = json.detect_encoding(head)
    # With no byte order mark that is a guess from NUL bytes, which a crash can also leave in UTF-8.
    is_guess = encoding.endswith(("-le", "-be"))
    starts_as_json = re.match(r'\s*\{\s*"', head.decode(encoding, "replace"))
    return "utf-8" if is_guess and not starts_as_json else encoding


def _lines(file: Path) -> Iterator[str]:
    """The lines that are not blank, from a file in UTF-8, UTF-16 or UTF-32."""
    try:
        with file.open("rb") as opened:
            text = io.TextIOWrapper(opened, _encoding(opened.peek()), "replace")
            yield from filter(None, (line.removeprefix("\ufeff").strip() for line in text))
    except OSError as error:
        raise BadInput(f"{file.name} cannot be read ({error.strerror})") from None


def _requests_in(member: Member) -> Iterator[bytes]:
    """A request on each line, or indented over many."""
    request: list[bytes] = []
    is_one_a_line = _VERSION.search(member.name)
    for line in Source(member).lines():
        request.append(line)
        is_whole = line.startswith((b"{", b"}")) and line.rstrip().endswith(b"}")
        if is_whole or (is_one_a_line and line.strip()):
            yield b"".join(request) if line.startswith(b"}") else line
            request = []
    if b"".join(request).strip():
        yield b"".join(request)


def _check_version(name: str) -> None:
    version = _VERSION.search(name)
    if version and int(version[1]) > FORMAT_VERSION:
        raise _TooNew(f"{Path(name).name} was written by a newer torch-otel; upgrade to read it")


def requests_in(file: Path, warn: Warn) -> Iterator[str | bytes]:
    """Of a file as a courier wrote it, or as any program has packed or rewritten it."""
    _check_version(file.name)
    if file.suffix == ".jsonl" and _VERSION.search(file.name):
        yield from _lines(file)
        return
    try:
        for member in unpack(file):
            _check_version(member.name)
            yield from _requests_in(member)
            for warning in member.warnings:
                warn(f"{Path(member.name).name}: {warning}")
    except _TooNew:
        raise
    except BadInput as error:
        warn(f"{file.name}: {error}")


def _is_being_written(file: Path) -> bool:
    name = _OURS.fullmatch(file.name)
    return bool(name and sign_of_life.is_alive(sign_of_life.path_for(file.parent, name["process"])))


def _newest_run(run: Run) -> Run:
    """An export may hold many runs, and other services."""
    ours = [process for process in run.processes if schema.RUN_ID in process.resource]
    if not ours:
        return run
    newest = max(ours, key=lambda process: process.last_seen).resource[schema.RUN_ID]
    kept = [process for process in ours if process.resource[schema.RUN_ID] == newest]
    others = len({process.resource[schema.RUN_ID] for process in ours}) - 1
    warning = [f"it holds {others + 1} runs, and the newest was read"] if others else []
    return Run(kept, run.warnings, run.folder, tuple(warning))


def read_run(path: Path) -> Run:
    files, problems = find_files(path), list[str]()
    root = Path(os.path.commonpath([file.parent for file in files]))
    names = {file: str(file.relative_to(root)) for file in files}
    sources = {name: requests_in(file, problems.append) for file, name in names.items()}
    being_written = {name for file, name in names.items() if _is_being_written(file)}
    try:
        run = build_run(sources, root, being_written, int(_last_written(files) * 1e9))
    except BadInput as error:
        raise BadInput(problems[0].removeprefix(f"{path.name}: ")) if problems else error from None
    run.warnings.extend(problems)
    is_a_run_folder = path.is_dir() and all(_VERSION.search(file.name) for file in files)
    return run if is_a_run_folder else _newest_run(run)
