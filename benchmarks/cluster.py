"""Simulated ranks: the cost of a report over many, and the data rate of each in 1,024."""

import os
import random
import subprocess
import sys
import tempfile
import time

from common import heading, row

from support.sampled_rank import SampledRank
from support.simulation import Rank
from torch_otel import schema
from torch_otel.reporting import summary_format
from torch_otel_exporters.courier.writer import Occasion
from torch_otel_exporters.otlp import otlp_json
from torch_otel_exporters.otlp.otlp_proto import encode_spans
from torch_otel_exporters.records import LogRecord


def simulate(folder, ranks):
    """Steps of half a second. Rank 7 straggles, and each hundredth step has another rank's stall."""
    for number in range(ranks):
        rank, work = Rank(number, ranks), 480 if number == 7 else 400
        for step in range(1000):
            stall = 900 * (step % 100 == 50)
            own = stall * (number == step * ranks // 1000)
            rank.step(work, input_ms=2 + own, wait_ms=498 - work + stall - own)
        rank.write(folder)


def an_hour_of(number, milliseconds):
    """The summaries of one of 1,024 ranks. Rank 7 straggles, and rank 500 stalls once a minute."""
    rank, usual = SampledRank(number, 1024), milliseconds / 25 * (1.2 if number == 7 else 1)
    noise = random.Random(number)  # equal times would compress too well
    steps_a_minute = 60_000 // milliseconds
    for step in range(60 * steps_a_minute):
        stall = 900 * (step % steps_a_minute == 50)
        own, scale = stall * (number == 500) + noise.random(), usual * noise.uniform(0.98, 1.02)
        stall += noise.random()
        rank.train(scale=scale, input_ms=own, wait_ms=milliseconds - 20 * scale + stall - own)
        if step % (5000 // milliseconds) == 0:
            memory = {
                schema.MEMORY_READINGS: [rank.now // 10**6, step, 2_000_000 + step % 999, 0, 0]
            }
            rank.ship(logs=[*rank.take_logs(), LogRecord(rank.now, "memory", memory)])
    rank.ship(None, Occasion.END, rank.take_logs())
    return rank, [span for span in rank.for_backends if span.name == schema.SUMMARY]


def write_summaries(folder, milliseconds):
    """Four ranks are simulated, and the others get a copy of the one that they are like."""
    simulated = {number: an_hour_of(number, milliseconds) for number in (0, 7, 8, 500)}
    for number in range(1024):
        rank, spans = simulated.get(number) or simulated[0 if number < 8 else 8]
        resource, copies = rank.resource | {schema.RANK: number, schema.INSTANCE: number}, []
        for index, span in enumerate(spans):
            summary = summary_format.unpack(summary_format.from_attributes(span.attributes)[1])
            summary.resource = resource
            parts = summary_format.to_attributes(summary_format.pack(summary), str(number), index)
            copies += [span._replace(attributes=attributes) for attributes in parts]
        with open(f"{folder}/{number}.json", "wb") as file:
            file.write(otlp_json.dumps(otlp_json.spans_request(resource, copies)))
    sizes = [
        sum(len(encode_spans(r.resource, [s])) for s in r.for_backends)
        for r, _ in simulated.values()
    ]
    return f"{sizes[0] / 3600:,.0f} B/s from each of the first 8 ranks, {sizes[2] / 3600:,.0f} from others"


def cost_of_report(folder, *options):
    command = [sys.executable, "-m", "torch_otel", "report", folder, *options]
    began = time.perf_counter()
    with open(f"{folder}/.printed", "w+") as printed:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=printed).pid, 0)
        printed.seek(0)
        assert status == 0 and "Rank 7 is a straggler" in printed.read()
    return f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB"


heading("measure", "result")
for milliseconds in (500, 50):
    with tempfile.TemporaryDirectory() as folder:
        row(f"summaries, at {milliseconds} ms a step", write_summaries(folder, milliseconds))
        row("report on an hour of them from 1,024 ranks", cost_of_report(folder))

with tempfile.TemporaryDirectory() as folder:
    simulate(folder, 1024)
    cost = cost_of_report(folder, "--html", f"{folder}/page")
    row("report and page for a run folder of 1,024 ranks and 1,000 steps", cost)

for name, number in (("a rank that reports detail", 0), ("any other rank", 500)):
    rates = []
    for milliseconds in (20, 500):
        rank = Rank(number, 1024)
        for step in range(5000):
            if step == 1000:
                rank.spans.clear()
                start = rank.now
            rank.step(milliseconds, wait_ms=milliseconds * (step % 100 == 99))
        rates.append(
            f"{len(encode_spans({}, rank.spans)) / (rank.now - start) * 1e9:,.0f} B/s at {milliseconds} ms a step"
        )
    row(f"spans of {name}, of 1,024; one step in 100 is slow", "; ".join(rates))
