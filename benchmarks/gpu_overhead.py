"""What torch-otel costs a GPT-2 training step on CUDA, with and without device time."""

import contextlib
import sys

import torch
from common import heading, interval, live_receiver, row
from turns import interleaved, warm_up

import torch_otel


def training(batch_size, mode):
    """Each step ends with a synchronisation, so no cost of ours can hide behind the next step."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=4, use_cache=False)).cuda().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    compiled = torch.compile(model, mode=mode)
    tokens = torch.randint(50_000, (batch_size, 512), device="cuda")

    def train():
        loss = compiled(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    train()
    return train


def ours(url, device_time):
    @contextlib.contextmanager
    def setting(work):
        def step():
            with torch_otel.step(), torch_otel.span("train"):
                work()

        torch_otel.instrument(endpoint=url, device_time=device_time)
        warm_up(step, False)
        yield step
        assert torch_otel.flush(60), "spans were dropped"
        torch_otel.uninstrument()

    return setting


if __name__ == "__main__":
    mode = sys.argv[1] if sys.argv[1:] else "default"
    heading("mode", "setting", "ratio", "added (us)", "the step takes")
    with live_receiver() as url:
        for name, setting in (
            ("host time", ours(url, False)),
            ("device time", ours(url, True)),
            ("noise floor", contextlib.nullcontext),
        ):
            pairs = interleaved(lambda: training(16, mode), setting, samples=4, repeats=1)
            ratio = interval([second / first for first, second in pairs])
            added = interval([(second - first) * 1e6 for first, second in pairs], 0)
            row(mode, name, ratio, added, f"{pairs[0][0] * 1e3:.1f} ms")
