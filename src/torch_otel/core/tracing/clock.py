"""Unix times whose differences are true even if the wall clock is set while a span is open.

Everything is measured on the monotonic clock. A span notes `offset` when it starts, and adds that
same number to each of its times.
"""

from time import monotonic_ns, time_ns

# NTP slews both clocks alike, so a larger change means that the wall clock was set.
_LEAST_JUMP = 250_000
_LONGEST_READING = 20_000


def wall_offset() -> int:
    """The wall clock less the monotonic one, read again if the thread was paused in between."""
    for _ in range(5):
        before, wall, after = monotonic_ns(), time_ns(), monotonic_ns()
        if after - before < _LONGEST_READING:
            break
    return wall - (before + after) // 2


offset = wall_offset()


def now() -> int:
    return monotonic_ns() + offset


def follow_wall_clock() -> None:
    """Let spans that start from now on agree with the wall clock again."""
    global offset
    offset += jump_since(offset)


def jump_since(earlier_offset: int) -> int:
    """By how much the wall clock has been set since `offset` had this value."""
    jump = wall_offset() - earlier_offset
    return jump if abs(jump) > _LEAST_JUMP else 0
