"""A FastAPI app with no step() in it, whose requests are traced by a middleware."""

import asyncio
import contextvars
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from opentelemetry import trace

import torch_otel

app, batcher, never = FastAPI(), ThreadPoolExecutor(1), threading.Event()


def backend(graph, inputs):
    open("compiling", "w").close()
    time.sleep(1)
    return graph


@torch.compile(backend=backend, dynamic=False)
def model(x):
    return x * 2


model(torch.ones(4))
os.remove("compiling")
torch_otel.mark_warm()


class Tracing:
    def __init__(self, app):
        self._app, self._tracer = app, trace.get_tracer("server")

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        with self._tracer.start_as_current_span(f"GET {scope['path']}", kind=trace.SpanKind.SERVER):
            await self._app(scope, receive, send)


app.add_middleware(Tracing)  # a recent FastAPI also makes a server span itself


@app.get("/health")
async def health():
    return os.getpid()


@app.get("/batched")
async def batched(rows: int = 4):
    await asyncio.sleep(0.03)
    return len(await asyncio.wrap_future(batcher.submit(model, torch.ones(rows))))


@app.get("/generate")
def generate():
    thread = threading.Thread(target=contextvars.copy_context().run, args=(model, torch.ones(9)))
    thread.start()
    thread.join()


@app.get("/blocked")
def blocked():
    never.wait()  # line: blocked


@app.get("/awaiting")
async def awaiting():
    await asyncio.Event().wait()  # line: awaiting


@app.get("/events")
async def events():
    async def rare():
        yield "first\n"
        await asyncio.sleep(3600)

    return StreamingResponse(rare())
