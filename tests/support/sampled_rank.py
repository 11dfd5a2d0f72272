"""A simulated training rank whose steps are made of sites, which are sampled at seeded random times."""

import random

from torch_otel import schema
from torch_otel.core.stack_text import Frame
from torch_otel.watchdog.samples.sites import Site
from torch_otel.watchdog.samples.source_lines import Work
from torch_otel.watchdog.samples.timeline import Timeline
from torch_otel_exporters.records import LogRecord

from .simulation import MS, Rank

RATE = 50


def site(activity, line, call, work=Work.TENSORS):
    return Site(activity, (Frame("/job/train.py", line, "main"),), call, "", work)


FORWARD, BACKWARD = site("forward", 10, "Linear.forward"), site("backward", 11, "Tensor.backward")
OPTIMIZER, EVALUATION = site("optimizer", 12, "SGD.step"), site("forward", 50, "Linear.forward")
METRIC, LOGGING = (
    site("other", 20, "json.dumps", Work.PYTHON),
    site("other", 30, "print", Work.PYTHON),
)
INPUT = site("input", 9, "Rows.__getitem__", Work.UNKNOWN)
MODEL = {FORWARD: 6, BACKWARD: 12, OPTIMIZER: 2}


class SampledRank(Rank):
    def __init__(self, rank=0, world_size=1):
        super().__init__(rank, world_size)
        self.steps.ledger.lists.is_training = True
        self._random, self._timeline, self._due = random.Random(rank), Timeline(), self.now
        self._lists = []

    def train(self, extra=None, scale=1, wait_ms=0, **options):
        """One step of the model, times `scale`, and then the milliseconds of the extra sites."""
        parts = {**{place: ms * scale for place, ms in MODEL.items()}, **(extra or {})}
        reached = self.now
        for place, milliseconds in {INPUT: options.get("input_ms", 0), **parts}.items():
            reached += int((milliseconds + wait_ms * (place is BACKWARD)) * MS)
            while self._due < reached:
                if self._timeline.sites[-1:] != [place]:
                    self._timeline.add(self._due, place, RATE)
                self._due += int(self._random.expovariate(RATE) * 1e9) + 1
        self.step(sum(parts.values()), wait_ms=wait_ms, **options)
        if self.steps.count % 50 == 0:  # as the job's own thread does about once a second
            self.steps.judge_batch()
            self._lists += self.take_lists()

    def take_logs(self):
        self._timeline.add(self.now, None, RATE)
        samples = {schema.SAMPLES: self._timeline.dumps(0), schema.SAMPLES_OF: 0}
        lists, self._lists, self._timeline = self._lists, [], Timeline()
        return [*lists, LogRecord(self.now, "", samples)]

    def write(self, folder, facts=None, logs=()):
        super().write(folder, facts, [*self.take_logs(), *logs])
