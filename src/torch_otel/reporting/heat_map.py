"""Where the cells of the page's rank-by-step heat map go."""

import bisect
import math
import statistics
from typing import Any

from . import words
from .run import Run

_ROWS, _COLUMNS = 64, 115
_LEVELS = (1.1, 1.3, 2, 5)
_LEAST_EXCESS = 0.002  # seconds


def build(run: Run, left: int, width: int) -> dict[str, Any] | None:
    """Ranks and steps are merged until they fit. The longest wins, so one slow rank still shows."""
    processes = [process for process in run.processes if process.steps and process.rank is not None]
    ranks = sorted({process.rank or 0 for process in processes})
    keys = sorted({key for process in processes for key in process.steps})
    if len(ranks) < 2 or len(keys) < 2:
        return None
    per_row, per_column = math.ceil(len(ranks) / _ROWS), math.ceil(len(keys) / _COLUMNS)
    row_of = {rank: index // per_row for index, rank in enumerate(ranks)}
    column_of = {key: index // per_column for index, key in enumerate(keys)}
    longest: dict[tuple[int, int], tuple[float, int, int]] = {}
    medians = []
    for process in processes:
        rank = process.rank or 0
        own = {
            k: s.seconds - s.times.collective + sum(s.before) - s.before.collective
            for k, s in process.steps.items()
        }
        medians.append(statistics.median(own.values()))
        for key, seconds in own.items():
            cell = row_of[rank], column_of[key]
            if cell not in longest or seconds > longest[cell][0]:
                longest[cell] = seconds, rank, key.number
    usual, rows = statistics.median_low(medians) or 1e-6, row_of[ranks[-1]] + 1
    height, cell_width = min(24, 448 // rows), width / (column_of[keys[-1]] + 1)
    cells = [
        {
            "x": left + column * cell_width,
            "y": row * height,
            "level": bisect.bisect_right(_LEVELS, seconds / usual),
            "title": f"rank {rank}, step {number}: {words.duration(seconds)}",
        }
        for (row, column), (seconds, rank, number) in longest.items()
        if seconds >= max(usual * _LEVELS[0], usual + _LEAST_EXCESS)
    ]
    labelled_rows = range(0, rows, math.ceil(20 / height))
    labelled_keys = dict.fromkeys(keys[len(keys) * sixth // 6] for sixth in range(6))
    return {
        "cells": cells,
        "levels": _LEVELS,
        "height": rows * height,
        "cell_width": cell_width,
        "cell_height": height,
        "row_labels": [
            (r * height + 5 + height // 2, f"rank {ranks[r * per_row]}") for r in labelled_rows
        ],
        "column_labels": [
            (left + column_of[k] * cell_width, f"step {k.number}") for k in labelled_keys
        ],
    }
