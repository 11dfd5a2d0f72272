"""With the frameworks that users run, and the examples as they are shipped."""

import concurrent.futures
import json
import re
import sys
import urllib.request

import pytest
import torch

import torch_otel
from support import spans
from support.jobs import PROGRAMS, ROOT, TIMEOUT
from support.receiver import free_port, wait_for
from support.waits import read_line

EXAMPLES = ROOT / "examples"


@pytest.mark.integration
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_trainer_gets_steps_with_no_code_changes(jobs, framework):
    pytest.importorskip(framework)
    jobs.cli("run", PROGRAMS / "frameworks" / f"{framework}_trainer.py")
    found = jobs.spans
    steps = found.named("torch.step")
    assert steps.values("torch.step.number") == [0, 1, 2, 3] and not found.orphans()
    for step in steps:
        inside = spans.Spans(span for span in found if span.trace == step.trace)
        assert inside.named("torch.compiled_region") and inside.having(
            "torch.range.kind", "optimizer"
        )
    assert found.having("torch.range.kind", "dataloader")


def test_distilgpt2_recompiles_name_their_real_causes(jobs):
    pytest.importorskip("transformers")
    jobs.python(EXAMPLES / "distilgpt2.py", "--backend", "eager")
    found = jobs.spans
    recompiles = found.named("torch.compile").having("torch.compile.recompile", True)
    assert {span["code.function.name"] for span in recompiles} == {"GPT2LMHeadModel.forward"}
    causes = [
        (s["torch.step.number"], s["torch.compile.cause"], s["torch.compile.cause_detail"])
        for s in recompiles
    ]
    by_step = {number: [c[1:] for c in causes if c[0] == number] for number in range(4)}
    # A longer prompt, then two prompts, against the entry of the same phase each time.
    assert by_step[1] == [("shape", by_step[1][0][1])] and "from 5 to 11" in by_step[1][0][1]
    assert [cause for cause, _ in by_step[2]] == ["shape"] * 2
    assert (
        all(re.search(r"shape\[0\],? changed from 1 to 2", detail) for _, detail in by_step[2])
        and by_step[3] == []
    )
    profiled = spans.Spans(
        span for span in found if span.trace == found.named("torch.step")[-1].trace
    )
    assert [s.name for s in profiled.ancestors(profiled.named("aten::addmm")[0])][-3:] == [
        "torch.compiled_region GPT2LMHeadModel.forward",
        "generate",
        "torch.step",
    ]


def test_the_closest_entry_is_found_for_llama_too(record):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).eval()
    model.forward = torch.compile(model.forward, backend="eager")
    record()

    def causes_for(*shape):
        known, ids = len(torch_otel.compilations()), torch.full(shape, 3)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, pad_token_id=0)
        return [found.cause_detail for found in torch_otel.compilations()[known:]]

    causes_for(1, 5)
    (longer,) = causes_for(1, 11)
    prefill, decode = causes_for(2, 7)
    assert longer.endswith("changed from 5 to 11")
    assert all(
        re.search(r"shape\[0\],? changed from 1 to 2$", cause) for cause in (prefill, decode)
    )


@pytest.mark.integration
def test_serving_puts_each_compile_and_call_under_its_request(jobs):
    pytest.importorskip("uvicorn")
    port = free_port()
    app = (
        "--app-dir",
        EXAMPLES,
        "--factory",
        "serving:create_app",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    )
    variables = {"TORCH_OTEL_OUTPUT_DIR": None, "TORCH_OTEL_SPAN_BUDGET": "1"}  # every call is kept
    server = jobs.launch(sys.executable, "-m", "uvicorn", *app, env=variables)
    wait_for(lambda: "Uvicorn running" in read_line(server.stderr))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        with opener.open(f"http://127.0.0.1:{port}/{path}", timeout=TIMEOUT) as response:
            return json.load(response)

    get("async?rows=16")
    paths = [f"{route}?rows=16&n={n}" for n in range(10) for route in ("async", "threaded")]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(get, [*paths[:10], "threaded?rows=13", *paths[10:]], timeout=TIMEOUT))
    folder = jobs.folder / "torch-otel-runs"
    wait_for(lambda: len(spans.from_folder(folder).named("torch.compiled_region")) == 23)
    server.terminate()
    jobs.finish(server, None)
    found = spans.from_folder(folder)
    (recompile,) = found.having("torch.compile.recompile", True)
    assert found.parent_of(recompile)["url.query"] == "rows=13"
    for request in found.named("GET"):
        ids = found.children(request).named("torch.compiled_region").values("torch.compile.id")
        assert ids == ["0/1" if request["url.query"] == "rows=13" else "0/0"]


def test_the_demo_finds_its_three_troubles(jobs):
    report = jobs.python(EXAMPLES / "demo.py").stdout
    found = jobs.findings(folder=jobs.folder / "torch-otel-runs")
    blamed = {(finding["kind"], finding["rank"], finding.get("reason")) for finding in found}
    assert blamed >= {("straggler", 1, "work"), ("slow_steps", 0, "input"), ("rank_stall", 0, None)}
    assert "It spends the extra time at " in report and "(json.dumps)" in report
    assert "60 steps" in report and "a batch had 13 rows instead of 16" in report
    # Whether the setting is kept depends on measured times, but its graphs and results do not.
    assert re.search(r"^\+ dynamic_sources +1 +0 .* same", report, re.MULTILINE)
