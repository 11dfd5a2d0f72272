"""The record of the `span()` blocks that wait for their step to be judged.

It lies in memory that the courier shares, so these spans outlive a kill although no system call
was made for them. The job clears it once they have been exported.
"""

import io
import marshal
import mmap
from typing import Any

from torch_otel_exporters import job_signals

# An entry is a tuple that begins with one of these, and with its step's token. Then come:
SPAN = 1  # its id, its parent's, its name, start and end (0 while it is open), and attributes
STEP_LEFT = 2  # the step's start and end, its number and epoch, and whether it is automatic
STEP_KEPT = 3  # nothing; the step's spans have gone to the courier in the usual way


class SpanLog:
    """Fills the end of a memory map. Only one thread at a time may change it."""

    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self._memory, self._start = memory, start
        memory.seek(start)

    def add(self, entry: tuple[Any, ...]) -> bool:
        """False if there is no room."""
        try:
            self._memory.write(marshal.dumps(entry))
        except ValueError:
            job_signals.reraise_if_from_handler()
            return False
        return True

    def clear(self) -> None:
        end = self._memory.tell()
        self._memory[self._start : end] = bytes(end - self._start)
        self._memory.seek(self._start)

    def read(self) -> list[tuple[Any, ...]]:
        """The entries of the steps that were not kept."""
        entries, data = [], io.BytesIO(self._memory[self._start :])
        with job_signals.suppress(EOFError, ValueError, TypeError):  # zeros follow the last one
            while True:
                entries.append(marshal.load(data))
        kept = {entry[1] for entry in entries if entry[0] == STEP_KEPT}
        return [entry for entry in entries if entry[1] not in kept]
