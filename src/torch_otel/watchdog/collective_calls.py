"""Reads back what a rank's flight recorder said, for the courier's gauges and for the report."""

import re
from typing import NamedTuple

from torch_otel_exporters.records import Attributes

from .. import schema

_CALL = re.compile(r"(.*)#(\d*) (\S*) \[(.*)\]")
_POINT_TO_POINT = re.compile(r"send|recv|batch|:coalesced")
# One member can finish these while another, which only waits for a third, has not.
_WITH_A_ROOT = ("broadcast", "reduce", "gather", "scatter", "_broadcast_oop", "_reduce_oop")


class Call(NamedTuple):
    """A collective in flight. A send or a receive has no number."""

    group: str
    number: int | None
    operation: str
    sizes: str


def in_flight(facts: Attributes) -> list[Call]:
    found = filter(None, map(_CALL.fullmatch, facts.get(schema.IN_FLIGHT, ())))
    return [Call(m[1], int(m[2]) if m[2] else None, m[3], m[4]) for m in found]


def passed(facts: Attributes) -> dict[str, int]:
    """The number of the last collective that was finished, by group."""
    parts = (text.rpartition("#") for text in facts.get(schema.PASSED, ()))
    return {group: int(number) for group, _, number in parts}


def awaited_by_all(calls: list[Call]) -> Call | None:
    """The oldest call, if no member can finish it before every member has begun it."""
    return next((c for c in calls[:1] if c.number and c.operation not in _WITH_A_ROOT), None)


def is_point_to_point(range_name: str) -> bool:
    return bool(_POINT_TO_POINT.search(range_name))
