"""Two real ranks that send only traces, and `report --from` on the store that has those."""

import json

import pytest

from support.backends import chromium, jaeger_behind
from support.jobs import line_of, our_lines
from support.receiver import free_port, wait_for
from support.tempo import Tempo

PROGRAM = "reporting/two_pods.py"
SECRET = "Bearer very-secret"
EXPECTED = {("hang", 1), ("straggler", 1), ("rank_stall", 0), ("slow_steps", 0)}


@pytest.fixture(params=["tempo", pytest.param("jaeger", marks=pytest.mark.backends)])
def store(request, receivers):
    receiver = receivers(signals=["traces"]).start()
    serving = (
        Tempo(receiver, SECRET).serving() if request.param == "tempo" else jaeger_behind(receiver)
    )
    with serving as url:
        yield request.param, receiver, ("--from", url, "--header", f"Authorization: {SECRET}")


def blamed(report):
    return {(finding["kind"], finding["rank"]) for finding in report["findings"]}


@pytest.mark.integration
def test_a_store_of_traces_has_the_whole_answer(jobs, store):
    kind, receiver, source = store
    variables = {
        **receiver.env,
        "WORLD_SIZE": "2",
        "TORCH_OTEL_RUN_ID": "pods",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = [jobs.start(PROGRAM, jobs.folder / "meet", env=variables | {"RANK": r}) for r in "01"]

    def stored(*more):
        result = jobs.cli(
            "report", *source, "--run", "pods", "--json", *more, env=receiver.env, status=None
        )
        return json.loads(result.stdout or '{"findings": [], "complete": false}')

    def is_hung():
        stalls = receiver.every_span.named("torch.stall").having("torch.step.number", 59)
        return {span.resource["torch.distributed.rank"]: span for span in stalls}

    wait_for(lambda: len(is_hung()) == 2)
    waiting, hung = is_hung()[0], is_hung()[1]
    assert hung.error and hung.end - hung.start >= 5e9 and hung.trace == waiting.trace
    file, _, line = line_of(PROGRAM, "hang").rpartition(":")
    assert hung["code.stacktrace"].startswith(f'  File "{file}", line {line}')

    def hangs_for_both():
        report = stored()
        return (
            any(f["kind"] == "hang" and f["waiting_ranks"] for f in report["findings"]) and report
        )

    live = wait_for(hangs_for_both)
    assert (
        blamed(live) >= EXPECTED
        and "interrupted" not in dict(blamed(live))
        and not live["complete"]
    )
    (listed,) = json.loads(jobs.cli("report", *source, "--json").stdout)
    assert (listed["run_id"], listed["service"], listed["ranks"]) == ("pods", "two_pods", 2)

    def sent(finding):
        return receiver.every_span.named("torch.finding").having("torch.finding.kind", finding)

    stored("--send")
    wait_for(
        lambda: (
            "sent 0 findings"
            in jobs.cli("report", *source, "--run", "pods", "--send", env=receiver.env).stderr
        )
    )
    assert len(sent("straggler")) == len(sent("rank_stall")) == len(sent("hang")) == 1
    assert sent("hang")[0].links == [(hung.trace, hung.parent)]
    recompile = receiver.spans.having("torch.compile.recompile", True)[0]
    assert sent("rank_stall")[0]["torch.finding.trace_id"] == recompile.trace
    if kind == "jaeger":
        page = chromium(
            jobs.folder,
            "--virtual-time-budget=10000",
            "--dump-dom",
            f"{source[1]}/trace/{sent('straggler')[0].trace}?uiFind=straggler",
        )
        assert "Rank 1 is a straggler" in page

    for rank in reversed(ranks):
        jobs.finish(rank)
    whole = jobs.report()
    summed = wait_for(lambda: (report := stored())["complete"] and report)
    assert blamed(summed) == blamed(whole) and summed["functions"] == whole["functions"]
    for key in ("steps", "wall_seconds", "time", "step_time"):
        assert summed[key] == pytest.approx(whole[key], rel=0.01, abs=0.01), key
    assert [f["location"] for f in summed["findings"]] == [f["location"] for f in whole["findings"]]
    assert line_of(PROGRAM, "fetch") in sent("slow_steps").values("torch.finding.location")
    assert sent("recompiles").values("torch.finding.rank") == [0]
    assert "No regressions" in jobs.cli("diff", *source, "pods", "pods").stdout
    jobs.cli("report", *source, "--run", "pods", "--send", "--every", "1s", env=receiver.env)


def test_each_mistake_gets_one_line_without_the_secret(jobs, receivers):
    receiver = receivers().start()
    with Tempo(receiver, SECRET).serving() as url:
        allowed = ("--from", url, "--header", f"Authorization: {SECRET}")
        mistakes = {
            ("--from", url, "--header", "Authorization: very-secret"): "refuses us (HTTP 401)",
            ("--from", url, "--header", SECRET): "must have the form 'Name: value'",
            (*allowed, "--run", "other"): "no summary of the run other",
            (*allowed, "--run", "other", "--send"): "say where to send",
            ("--from", f"http://me:very-secret@127.0.0.1:{free_port()}"): "cannot be reached",
            ("--from", receiver.url): "neither Jaeger's query API",
            ("--run", "pods"): "--run needs --from",
        }
        for arguments, message in mistakes.items():
            result = jobs.cli("report", *arguments, status=2)
            (line,) = our_lines(result.stderr)
            assert message in line and "very-secret" not in result.stderr
        variables = {"TORCH_OTEL_QUERY_HEADERS": f"authorization={SECRET.replace(' ', '%20')}"}
        assert "No run has sent" in jobs.cli("report", "--from", url, env=variables).stdout
