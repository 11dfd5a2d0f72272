"""A job on NCCL, or on its like, with one fault on one rank. Its settings are `name=value` arguments.

The ranks are forked from one process, which saves importing torch for each.
"""

import ast
import ctypes
import gc
import os
import sys
import time
import traceback
import types

import accelerator
import torch
import torch._dynamo
import torch.distributed as dist

import torch_otel

job = types.SimpleNamespace(
    ranks=3,
    steps=50,
    fault="none",
    culprit=1,
    at=12,  # the step of a fault that comes once
    size=1.0,  # scales the fault
    sync=1,  # every so many steps, or with 0 never
    model="plain",
    holds_gil=False,  # while a launch waits for room in the queue
)
for name, _, value in (argument.partition("=") for argument in sys.argv[1:]):
    setattr(job, name, value if isinstance(getattr(job, name), str) else ast.literal_eval(value))
WORK = 40  # milliseconds on the device


def has(fault, number=None):
    return rank == job.culprit and job.fault == fault and number in (None, job.at)


def work(milliseconds):
    more = 1 + job.size / 2 * has("slow_device")
    accelerator.work(milliseconds * more, int(milliseconds * 2), job.holds_gil)


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return job.steps

    def __getitem__(self, number):
        if has("slow_input"):
            time.sleep(WORK / 1000 * (1 + job.size))  # line: slow input
        return torch.ones(3 if has("recompile", number) else 2)


class NeverSaved:
    def __reduce__(self):
        time.sleep(600)


class Kernels(torch.autograd.Function):
    """Takes a third of a layer's time in forward, and the rest in backward."""

    @staticmethod
    def forward(context, x):
        work(WORK / 12)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        work(WORK / 6)
        return gradient


class Layer(torch.nn.Linear):
    def forward(self, x):
        return super().forward(Kernels.apply(x))


class SlowOptimizer(torch.optim.SGD):
    def step(self):
        accelerator.work(5)


def slow_backend(graph, _):
    time.sleep(job.size * has("recompile"))
    return graph.forward


def misbehave(number):
    if has("host_work"):
        time.sleep(WORK / 1000 * (1 + job.size))  # line: host work
    elif has("hang", number):
        time.sleep(600)  # line: hang
    elif has("hang_with_gil", number):
        ctypes.PyDLL(None).sleep(600)  # line: hang with gil
    elif has("checkpoint", number):
        torch.save(NeverSaved(), f"saved-{rank}")
    elif has("stuck_kernel", number):
        accelerator.work(600_000)
        loss[0].item()  # line: stuck kernel


def plain():
    work(WORK)
    dist.all_reduce(loss)


def overlapped():
    """The collective takes 10 ms, and 20 ms of work hide it."""
    work(WORK / 2)
    pending = dist.all_reduce(loss, async_op=True)
    work(WORK / 2)
    pending.wait()


def functional():
    work(WORK / 2)
    pending = torch.ops._c10d_functional.all_reduce.default(loss, "sum", "0")
    torch.ops._c10d_functional.wait_tensor.default(pending)
    work(WORK / 2)


def own_stream():
    work(WORK)
    side.wait_stream(main := torch.accelerator.current_stream())
    with side:
        dist.all_reduce(loss)
    main.wait_stream(side)


def unbatched():
    work(WORK)
    (dist.recv if rank else dist.send)(loss, 1 - rank)


def pipeline():
    work(WORK)
    ahead, behind = (rank + 1) % job.ranks, (rank - 1) % job.ranks
    calls = [dist.P2POp(dist.isend, loss, ahead), dist.P2POp(dist.irecv, loss.clone(), behind)]
    for pending in dist.batch_isend_irecv(calls):
        pending.wait()


def make_step():
    if job.model == "graph":
        with accelerator.capture() as graph:
            plain()
        return graph.replay
    if job.model not in ("ddp", "fsdp"):
        return globals()[job.model]
    model = torch.nn.Sequential(*(Layer(64, 64) for _ in range(4))).to(accelerator.DEVICE)
    if job.model == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(accelerator.DEVICE, (job.ranks,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    optimizer = SlowOptimizer(model.parameters(), 0.1)
    rows = torch.ones(2, 64, device=accelerator.DEVICE, requires_grad=True)

    def train():
        model(rows).sum().backward()
        optimizer.step()

    return train


def run():
    global loss, side
    torch_otel.instrument(run_id="cluster")
    loss, side = accelerator.start(), torch.Stream(accelerator.DEVICE)
    accelerator.join_group(
        init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=job.ranks
    )
    if accelerator.simulated and job.model == "overlapped":
        accelerator.simccl().set_kernel_time(10_000_000)
    if accelerator.simulated and "TEST_QUERIES_BLOCK" in os.environ:
        accelerator.simccl().block_queries()
    train, prepare = (
        make_step(),
        torch.compile(lambda x: x.sin(), backend=slow_backend, dynamic=False),
    )
    prepare(torch.ones(2))
    torch_otel.mark_warm()
    dist.all_reduce(loss)
    torch.accelerator.synchronize()
    gc.disable()  # a full collection would be a slow step
    batches = iter(torch.utils.data.DataLoader(Batches(), batch_size=None))
    for number in range(job.steps):
        if has("hang_between_steps", number):
            time.sleep(600)  # line: hang between steps
        with torch_otel.step(number):
            prepare(next(batches))
            misbehave(number)
            train()
            if job.sync and number % job.sync == job.sync - 1:
                loss[0].item()  # line: sync
    torch.accelerator.synchronize()
    assert torch_otel.flush(60)
    torch_otel.uninstrument()


torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(1))  # so that no rank loads Dynamo
children = []
for rank in range(job.ranks):
    if not (pid := os.fork()):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.ranks))
        if job.model == "pipeline":
            os.environ["OTEL_RESOURCE_ATTRIBUTES"] = f"torch.pipeline.stage={rank}"
        try:
            run()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    children.append(pid)
while children:
    pid, status = os.wait()
    children.remove(pid)
    if status:  # its peers would wait for it for good
        for pid in children:
            os.kill(pid, 9)
        sys.exit(1)
