"""A backend in Python, whose `wait` calls its base's, which we mark. Prints its calls."""

import contextlib
import datetime

import accelerator
import torch

import torch_otel

original, calls = vars(torch.distributed.Work)["wait"], []


class Done(torch.distributed.Work):
    def wait(self, *arguments):
        calls.append(1)
        return super().wait(datetime.timedelta(milliseconds=1))


torch_otel.instrument()
accelerator.start()
with torch_otel.step(), contextlib.suppress(RuntimeError):  # the base's own times out
    Done().wait()
torch_otel.uninstrument()
print(len(calls), vars(torch.distributed.Work)["wait"] is original)
