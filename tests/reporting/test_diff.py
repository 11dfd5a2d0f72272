"""torch-otel diff."""

import json

from support import spans

BETTER_OR_WORSE = "reporting/better_or_worse.py"


def copy_with_ten_times_the_means(run, folder):
    """As if a few calls had been held up: the fastest is as it was."""
    requests = spans.requests_in(run)
    for _, metric in spans.items(requests, "Metrics", "metrics"):
        for point in metric.get("histogram", {}).get("dataPoints", ()):
            point["sum"] *= 10
    folder.mkdir()
    (folder / "all.jsonl").write_text("".join(f"{json.dumps(request)}\n" for request in requests))
    return folder


def test_diff_passes_the_same_program_and_fails_a_worse_one(jobs):
    for name in ("first", "second", "worse"):
        jobs.run(BETTER_OR_WORSE, name)
    first, second, worse = (jobs.runs / name for name in ("first", "second", "worse"))
    # The machine can be several times slower for the whole of one run.
    any_time = [f"--{name}-time=1e6" for name in ("lookup", "pregraph", "compile")]
    assert jobs.cli("diff", first, second, *any_time).stdout.endswith("No regressions.\n")
    with_hiccups = copy_with_ten_times_the_means(first, jobs.folder / "hiccups")
    changes = json.loads(jobs.cli("diff", first, with_hiccups, "--json").stdout)["changes"]
    (lookups,) = [c for c in changes if c["measure"] == "lookup time"]
    assert lookups["after"] > 9 * lookups["before"] and not lookups["is_regression"]
    changes = json.loads(jobs.cli("diff", first, worse, "--json", status=1).stdout)["changes"]
    assert {"recompiles", "graph breaks"} <= {c["measure"] for c in changes if c["is_regression"]}
    lenient = [
        f"--{name}=1e6" for name in ("guards", "lookup-time", "pregraph-time", "compile-time")
    ]
    jobs.cli("diff", first, worse, "--recompiles", 2, "--graph-breaks", 1, *lenient)
