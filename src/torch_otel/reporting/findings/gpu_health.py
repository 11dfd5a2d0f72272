"""Adds what NVML said at the time to a finding that blames a rank's device, or tells of its death."""

from typing import Any

from ... import schema
from .. import words
from ..run import Process
from .common import Finding


def with_gpu_health(finding: Finding, process: Process, start: int, end: int) -> Finding:
    """Each record holds until the next one, so the last that came before `start` counts too."""
    records = [row for row in process.gpu_health if row.start <= end]
    records = records[max(0, sum(row.start <= start for row in records) - 1) :]
    if not records:
        return finding
    throttles = list(dict.fromkeys(t for row in records for t in row.get(schema.GPU_THROTTLED, ())))
    facts: dict[str, Any] = records[-1].attributes | (
        {schema.GPU_THROTTLED: throttles} if throttles else {}
    )
    xids, errors = facts.get(schema.GPU_XIDS), facts.get(schema.GPU_ECC_ERRORS)
    found = {
        f"throttling by {' and by '.join(throttles)}": throttles,
        words.count(errors or 0, "uncorrected ECC error"): errors,
        words.numbered("Xid error", xids or ()): xids,
        f"the error '{facts.get(schema.GPU_PROBLEM)}'": facts.get(schema.GPU_PROBLEM),
    }
    kinds = {
        schema.GPU_THROTTLED: "no throttling",
        schema.GPU_ECC_ERRORS: "no ECC error",
        schema.GPU_XIDS: "no Xid error",
    }
    said = [text for text, is_so in found.items() if is_so]
    said = said or [text for key, text in kinds.items() if key in facts]
    finding.message += f" For its GPU, NVML reported {', '.join(said)}."
    finding.details["gpu_health"] = {key.rpartition(".")[2]: value for key, value in facts.items()}
    return finding
