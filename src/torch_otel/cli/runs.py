"""Where `report` and `diff` get a run: from files, or from a backend."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from torch_otel_exporters import settings
from torch_otel_exporters.env import Environment, parse_url

from ..reporting.run import Run
from ..reporting.run_folder import read_run
from .common import CommandError, reading

if TYPE_CHECKING:
    from ..reporting.stored_runs import StoredRuns


def _headers(given: list[str]) -> dict[str, str]:
    """No message shows a value."""
    none: tuple[tuple[str, str], ...] = ()
    headers = dict(Environment().get("TORCH_OTEL_QUERY_HEADERS", settings.parse_headers, none))
    for name, colon, value in (text.partition(":") for text in given):
        if not (colon and settings.is_header(name.strip(), value.strip())):
            raise CommandError("--header must have the form 'Name: value'")
        headers[name.strip().lower()] = value.strip()
    return headers


def stored_runs(arguments: argparse.Namespace) -> "StoredRuns":
    from ..importers import trace_stores  # here, since `requests` is slow to load
    from ..reporting.stored_runs import StoredRuns

    try:
        url = parse_url(arguments.store)
    except ValueError as error:
        raise CommandError(f"--from {error}") from None
    with reading(settings.Endpoint(url).address):
        return StoredRuns(trace_stores.connect(url, _headers(arguments.header)), arguments.since)


def read(arguments: argparse.Namespace, name: str | Path) -> Run:
    """`name` is a path, or with --from a run's id."""
    if not arguments.store:
        with reading(name):
            return read_run(Path(name))
    runs = stored_runs(arguments)
    with reading(runs.store.address):
        return runs.read(str(name))
