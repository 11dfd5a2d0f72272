"""The `torch-otel` command. Each subcommand imports what it needs only when it runs."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch_otel_exporters import env, settings

from ..core.output.options import number_parser, parse_max_spans
from .common import CommandError, complain

_RUN_USAGE = "torch-otel run COMMAND|SCRIPT|-m MODULE [args]"
_count = number_parser(int, 0)


def _percent(text: str) -> float:
    """A threshold in percent. `inf` is accepted, and allows any growth."""
    if not float(text) >= 0:
        raise ValueError("it must be a number, 0 or more")
    return float(text)


def _seconds(text: str) -> float:
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    try:
        if text[-1:] in units:
            return env.parse_positive(text[:-1]) * units[text[-1]]
        return env.parse_positive(text)
    except ValueError:
        raise ValueError("it must be a time such as 90s, 10m, 6h or 7d") from None


class _ShowVersion(argparse.Action):
    """`--version`. It reads the package's metadata, which is slow, only when it is used."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **kw: Any) -> None:
        from importlib import metadata

        print(parser.prog, metadata.version("torch-otel"))
        parser.exit()


class _Parser(argparse.ArgumentParser):
    """A parser with a method for each kind of option that the subcommands have."""

    def add_switch(self, flag: str, help: str) -> None:
        self.add_argument(flag, action="store_true", help=help)

    def add_value(
        self, flag: str, metavar: str, parse: Callable[[str], Any], help: str, default: Any = None
    ) -> None:
        """Unlike argparse's `type`, `parse` has the message of its ValueError shown."""

        def check(text: str) -> Any:
            try:
                return parse(text)
            except ValueError as error:
                raise argparse.ArgumentTypeError(str(error)) from None

        self.add_argument(flag, metavar=metavar, type=check, help=help, default=default)

    def add_store(self) -> None:
        help = "read from Jaeger's or Tempo's query API, such as http://localhost:16686"
        self.add_argument("--from", dest="store", metavar="URL", help=help)
        help = "for --from, such as 'Authorization: Bearer ...' (default: TORCH_OTEL_QUERY_HEADERS)"
        self.add_argument(
            "--header", action="append", default=[], metavar="'NAME: VALUE'", help=help
        )
        self.add_value(
            "--since", "TIME", _seconds, "how far back to look (default: 7d)", _seconds("7d")
        )

    def add_endpoint(self) -> None:
        self.add_value("--endpoint", "URL", env.parse_url, "default: OTEL_EXPORTER_OTLP_ENDPOINT")
        self.add_argument("--protocol", choices=settings.PROTOCOLS, help="default: http/protobuf")


def _parser() -> _Parser:
    from ..reporting.diff import Thresholds  # here, so that `run` does not load it into the job

    parser = _Parser(prog="torch-otel", description="torch.compile on your OpenTelemetry traces.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **options: Any) -> _Parser:
        return commands.add_parser(name, help=summary, description=summary, **options)

    run = command(
        "run", "instrument every Python below a command, without editing it", usage=_RUN_USAGE
    )
    run.epilog = "Options come from TORCH_OTEL_* and OTEL_* variables."

    report = command("report", "say where a run's time went, and what to fix")
    folder_help = "a run folder, its parent for the newest run, or a JSON file of traces"
    report.add_argument("folder", metavar="DIR", nargs="?", type=Path, help=folder_help)
    report.add_switch("--json", "print JSON")
    report.add_value("--html", "FILE", Path, "also write a self-contained page")
    report.add_store()
    report.add_argument("--run", metavar="ID", help="with --from; without it, the runs are listed")
    report.add_switch("--send", "send the findings that the backend lacks to it, as spans")
    report.add_value("--every", "TIME", _seconds, "with --send: repeat until the run has ended")
    report.add_endpoint()

    diff = command("diff", "compare two runs; exit 1 on a regression")
    for name in ("before", "after"):
        diff.add_argument(
            name, metavar=name.upper(), help="a folder or file; with --from, a run's id"
        )
    diff.add_store()
    diff.add_switch("--json", "print JSON")
    for name, default in Thresholds._field_defaults.items():
        flag, allow = f"--{name.replace('_', '-')}", "growth to allow"
        metavar, parse = "PERCENT", _percent
        if name in ("recompiles", "graph_breaks"):
            metavar, parse, allow = "N", _count, "new ones to allow for each function"
        diff.add_value(flag, metavar, parse, f"{allow} (default: {default})", default)

    tune = command("tune", "run a command several times, to find settings that help torch.compile")
    tune.add_switch("--json", "print JSON")
    tune.add_value(
        "--steps",
        "N",
        number_parser(int, 1),
        "end each trial after this many steps or compiled calls",
    )
    tune.add_argument("job", metavar="COMMAND...", nargs=argparse.REMAINDER, help="as for `run`")

    load = command("import", "read Kineto traces, TORCH_TRACE logs and flight recorder dumps")
    load.add_argument("paths", metavar="FILE|DIR", nargs="+", type=Path)
    output_help = "default: ./torch-otel-runs, unless there is an endpoint"
    load.add_value("--output-dir", "DIR", Path, output_help)
    load.add_endpoint()
    spans_help = "for each trace (default: 5000); 0 folds nothing"
    load.add_value("--max-spans", "N", parse_max_spans, spans_help)
    load.add_switch("--shift-to-now", "move the spans to the present; backends hide old ones")
    load.add_argument("--run-id", help="default: a new one")
    load.add_argument("--service-name", help="default: torch-otel-import")

    send = command("send", "deliver a run folder, or what was spooled")
    send.add_argument("folder", metavar="DIR", type=Path)
    send.add_endpoint()

    profile = command("profile", "record a Kineto window in a job that is running on this host")
    profile.add_argument("job", metavar="PID|RUN_ID", nargs="?", help="default: the only run")
    profile.add_argument("--rank", type=int, help="default: every rank on this host")
    positive = env.parse_positive
    profile.add_value("--steps", "STEPS", positive, "default: 1", 1)
    profile.add_value("--seconds", "SECONDS", positive, "the window's limit (default: 10)", 10)
    profile.add_value("--wait", "SECONDS", positive, "for the next step to begin (default: 30)", 30)
    profile.add_switch("--list", "only list the jobs")

    doctor = command("doctor", "check hooks and endpoint; build the C++ extension now")
    doctor.add_endpoint()
    doctor.add_switch("--device", "prove device time, profiles and graph captures here instead")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    # Everything after `run` belongs to the user's program, whose errors are not ours to catch.
    if arguments[:1] == ["run"] and arguments[1:2] not in (["-h"], ["--help"]):
        from .run import run

        return run(arguments[1:], _RUN_USAGE)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    module = "import_files" if options.command == "import" else options.command
    try:
        return int(importlib.import_module(f".{module}", __name__).main(options))
    except CommandError as error:
        complain(str(error))
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
