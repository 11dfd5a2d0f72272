"""Hangs in a step. Its courier is given a py-spy that may not read it."""

import sys

import torch_otel
from torch_otel.core.output import output

output.WATCHER = "watcher_without_permission:JobWatcher"
torch_otel.instrument()
with torch_otel.step():
    sys.stdin.readline()  # line: stuck
