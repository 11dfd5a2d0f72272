"""Two forks of this process take short turns at the same work, one of them inside a setting.

A shared machine drifts by several percent within a second, which hides anything smaller from
measurements in long blocks.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time

import torch.distributed
from common import seconds

TURN = 0.02
WARM_UP = 45  # past the first steps, which are always exported
_HICCUP = 1.5


def warm_up(work, is_rank):
    """Ranks must all take the same number of steps."""
    deadline = time.monotonic() + 0.1 * (not is_rank)
    seconds(work, WARM_UP)
    while time.monotonic() < deadline:
        work()


def _take_turns(pipe, make_work, setting, repeats, rank, ranks, meeting_place):
    if ranks > 1:
        store = torch.distributed.FileStore(meeting_place, ranks)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    plain = make_work()
    while (is_inside := pipe.recv()) is not None:
        with setting(plain) if is_inside else contextlib.nullcontext(plain) as work:
            warm_up(work, ranks > 1)
            os.sched_setaffinity(0, {rank})  # this thread alone
            pipe.send(None)
            while pipe.recv():
                pipe.send(seconds(work, repeats))
            os.sched_setaffinity(0, range(os.cpu_count()))
        pipe.send(None)


def _ask(side, message):
    for pipe in side:
        pipe.send(message)
    return [pipe.recv() for pipe in side]


def _round(plain, other, turns):
    for side in (plain, other):
        for pipe in side:
            pipe.send(side is other)
    for pipe in plain + other:
        pipe.recv()
    pairs = [[max(_ask(side, True)) for side in (plain, other)] for _ in range(turns + 2)][2:]
    _ask(plain + other, False)
    limits = [_HICCUP * statistics.median(times) for times in zip(*pairs, strict=True)]
    steady = [pair for pair in pairs if pair[0] < limits[0] and pair[1] < limits[1]]
    return tuple(map(statistics.mean, zip(*steady, strict=True)))


def interleaved(make_work, setting, samples=6, turns=60, ranks=1, can_be_undone=True, repeats=None):
    """Pairs of seconds for one call: of `make_work()`, and of what `setting(work)` yields.

    Each process has a small bias of its own, so a sample is two rounds with the roles swapped.
    With `repeats`, the calls in one turn, this process runs no work, so its forks may use CUDA.
    """
    if repeats is None and ranks > 1:
        repeats = 1
    elif repeats is None:
        work = make_work()
        seconds(work, 10)
        repeats = max(1, int(TURN / seconds(work, 10)))
    sides, processes, results = ([], []), [], []
    with tempfile.TemporaryDirectory() as folder:
        for number, side in enumerate(sides):
            for rank in range(ranks):
                near, far = multiprocessing.Pipe()
                arguments = (far, make_work, setting, repeats, rank, ranks, f"{folder}/{number}")
                fork = multiprocessing.get_context("fork").Process
                processes.append(fork(target=_take_turns, args=arguments, daemon=True))
                processes[-1].start()
                far.close()
                side.append(near)
        if can_be_undone:
            for _ in range(samples):
                both = _round(*sides, turns), _round(*reversed(sides), turns)
                results.append(tuple(map(statistics.mean, zip(*both, strict=True))))
        else:
            results.append(_round(*sides, turns))
        for pipe in sides[0] + sides[1]:
            pipe.send(None)
        for process in processes:
            process.join()
    return results
