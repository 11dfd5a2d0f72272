"""`torch-otel report`: a run's findings as text, JSON or an HTML page."""

import argparse
import gc
import json
import os
import sys
from pathlib import Path

from torch_otel_exporters.folders import open_private

from ..core.output.options import DEFAULT_FOLDER
from ..reporting import data, page, text
from ..reporting.run_folder import read_run
from .common import complain, reading


def main(arguments: argparse.Namespace) -> int:
    gc.disable()  # reading makes many objects and no cycles, so collecting only costs time
    folder = arguments.folder or Path(os.environ.get("TORCH_OTEL_OUTPUT_DIR") or DEFAULT_FOLDER)
    with reading(folder):
        run = read_run(folder)
    report = data.build(run)
    for warning in report["warnings"]:
        complain(warning)
    if path := arguments.html:
        with reading(path), open(path, "w", encoding="utf-8", opener=open_private) as file:
            file.write(page.render(run, report))
    wrap = sys.stdout.isatty()
    print(json.dumps(report, indent=2) if arguments.json else text.render(report, wrap))
    return 0
