"""What the subcommands share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from torch_otel_exporters import settings
from torch_otel_exporters.env import Environment
from torch_otel_exporters.settings import Endpoint

from ..core.output.options import Options
from ..importers.source import BadInput
from ..safety import printable

# How long a command goes on trying an endpoint that takes nothing.
PATIENCE = 15.0

OK, NOTE, FAIL = "ok", "note", "FAIL"
Check = tuple[str, str]  # one of those, and what `doctor` found


class CommandError(Exception):
    """Ends the command with one line and exit status 2."""


def complain(message: str) -> None:
    print(f"torch-otel: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise CommandError(f"{path}: {error}") from None
    except OSError as error:
        raise CommandError(f"{error.filename or path}: {error.strerror}") from None


def configure(arguments: argparse.Namespace) -> tuple[Options, dict[str, Endpoint], Environment]:
    """Flags that share a name with an option beat that option's variable."""
    environment = Environment()
    try:
        options = Options.resolve(vars(arguments), environment)
    except ValueError as error:
        raise CommandError(str(error)) from None
    endpoints = settings.resolve_endpoints(options.endpoint, options.protocol, environment)
    return options, endpoints, environment
