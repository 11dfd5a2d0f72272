"""A small training job with one fault, or with `fixed` after its name, with the printed fix applied.

The model and most faults last for a set time. So on a machine of any speed, a fault is large beside
the model, and lasts long enough for its stack to be sampled many times.
"""

import gc
import json
import sys
import time

import torch

import torch_otel

torch_otel.instrument()
torch.set_num_threads(1)
fault, is_fixed = sys.argv[1], "fixed" in sys.argv
has_slow_rows = fault in ("no_workers", "too_few_workers")


def for_cpu_seconds(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        yield


class Model(torch.nn.Linear):
    def forward(self, x):
        for _ in for_cpu_seconds(0.005):
            torch.ops.aten.mm(WIDE, WIDE)
        return super().forward(x)


class Rows(torch.utils.data.Dataset):
    is_open = False

    def __len__(self):
        return 10 if fault == "worker_start" else 40

    def __getitem__(self, index):
        if fault == "worker_start" and not self.is_open:
            time.sleep(0.6)  # line: worker_start
            self.is_open = True
        if has_slow_rows:
            time.sleep(0.08)  # line: slow rows
        return torch.ones(8)


def report_progress():
    for _ in for_cpu_seconds(0.08):
        json.dumps(HISTORY)  # line: python


def evaluate():
    with torch.no_grad():
        for _ in for_cpu_seconds(1.0):
            model(torch.ones(8))


WIDE, HISTORY = torch.ones(400, 400), [0.1] * 300_000
model = Model(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
options = {"num_workers": int(fault in ("worker_start", "too_few_workers"))}
if is_fixed and fault in ("worker_start", "no_workers", "too_few_workers"):
    options = {"num_workers": 1 if fault == "worker_start" else 4, "persistent_workers": True}
loader = torch.utils.data.DataLoader(Rows(), batch_size=None, **options)
epochs = {"worker_start": 5, "evaluation": 2}.get(fault, 1)
assert torch_otel.flush(120)  # The courier, which takes the samples, has now started.
for number, x in enumerate(x for _ in range(epochs) for x in loader):
    model(x).sum().backward()
    optimizer.step()
    if fault == "python":
        report_progress()
    if fault == "collect" and not is_fixed:
        gc.collect()  # line: collect
    if fault == "checkpoint" and (not is_fixed or number == 39):
        for _ in for_cpu_seconds(0.08):
            torch.save(HISTORY, "state.pt")  # line: checkpoint
    if fault == "stall" and number == 30:
        time.sleep(1.5)  # line: stall
    if fault == "evaluation" and number % 20 == 18:
        evaluate()
