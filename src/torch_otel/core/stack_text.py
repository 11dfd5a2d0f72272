"""A thread's stack as attributes, in the job and in its courier."""

import itertools
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import NamedTuple

from torch_otel_exporters.records import Attributes

from .. import schema
from ..user_code import is_users_file

_MAX_FRAMES = 60


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def described(frames: Iterable[FrameType]) -> list[Frame]:
    first = itertools.islice(frames, _MAX_FRAMES)
    return [Frame(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in first]


def stack_below(top: FrameType) -> list[Frame]:
    return described(frame for frame, _ in traceback.walk_stack(top))


def is_idle_event_loop(frames: Sequence[Frame]) -> bool:
    """Asyncio's own loop waits in a selector. One that is written in C shows only its caller."""
    is_a_loop = any("/asyncio/" in frame.file for frame in frames[:2])
    return is_a_loop and frames[0].file.endswith(("/selectors.py", "/runners.py"))


def stack_attributes(frames: Sequence[Frame]) -> Attributes:
    """The innermost frame comes first, so that a backend which cuts the text keeps it."""
    lines = (
        f'  File "{file}", line {line}, in {name}' for file, line, name in frames[:_MAX_FRAMES]
    )
    place = next((frame for frame in frames if is_users_file(frame.file)), frames[0])
    return {schema.STACK: "\n".join(lines), schema.STALL_LOCATION: f"{place.file}:{place.line}"}
