"""`torch-otel report`: a run's findings as text, JSON or an HTML page, or sent to a backend."""

import argparse
import dataclasses
import gc
import json
import os
import sys
import time

from torch_otel_exporters.folders import open_private

from ..core.output.options import DEFAULT_FOLDER
from ..reporting import caches, data, findings, page, text
from ..reporting.findings.common import Finding
from ..reporting.run import Run
from . import runs
from .common import CommandError, complain, reading


def main(arguments: argparse.Namespace) -> int:
    gc.disable()  # reading makes many objects and no cycles, so collecting only costs time
    _check(arguments)
    if arguments.store and not arguments.run:
        return _list_runs(arguments)
    name = (
        arguments.run
        or arguments.folder
        or os.environ.get("TORCH_OTEL_OUTPUT_DIR")
        or DEFAULT_FOLDER
    )
    if not arguments.send:
        _show(arguments, runs.read(arguments, name))
        return 0
    from .send_findings import FindingSender, may_still_run

    sender, is_first = FindingSender(arguments), True
    while True:
        try:
            run = runs.read(arguments, name)
            found = _show(arguments, run) if is_first else findings.find(run, complain)
            is_sent = sender.send(run, found)
            if not (arguments.every and may_still_run(run)):
                return 0 if is_sent else 1
            del run, found
        except CommandError as error:
            if is_first:
                raise
            complain(f"{error}; trying again")
        is_first = False
        caches.forget_all()
        gc.collect()
        time.sleep(arguments.every)


def _check(arguments: argparse.Namespace) -> None:
    if arguments.store and arguments.folder:
        raise CommandError("give a folder or --from, and not both; name a stored run with --run")
    if arguments.run and not arguments.store:
        raise CommandError("--run needs --from")
    if arguments.every and not arguments.send:
        raise CommandError("--every needs --send")
    if arguments.send and not arguments.run:
        raise CommandError("--send needs --from and --run, to see which findings the backend has")


def _show(arguments: argparse.Namespace, run: Run) -> list[Finding]:
    report, found = data.build_with_findings(run)
    for warning in report["warnings"]:
        complain(warning)
    if path := arguments.html:
        with reading(path), open(path, "w", encoding="utf-8", opener=open_private) as file:
            file.write(page.render(run, report))
    wrap = sys.stdout.isatty()
    print(json.dumps(report, indent=2) if arguments.json else text.render(report, wrap), flush=True)
    return found


def _list_runs(arguments: argparse.Namespace) -> int:
    stored = runs.stored_runs(arguments)
    with reading(stored.store.address):
        listed = stored.listed()
    for problem in sorted(stored.store.problems):
        complain(f"runs may be missing: {problem}")
    if arguments.json:
        print(json.dumps(list(map(dataclasses.asdict, listed)), indent=2))
    elif listed:
        rows = [
            [
                run.run_id,
                run.service,
                time.strftime("%Y-%m-%d %H:%M", time.localtime(run.first_seen)),
                f"{run.ranks:,}",
            ]
            for run in listed
        ]
        print(
            *text.table([["run", "service", "first seen", "ranks"], *rows], 3, widest=200), sep="\n"
        )
        print("Add --run and one of these ids to see its report.")
    else:
        print("No run has sent a summary in that time. Look further back with --since.")
    return 0
