"""Exported metrics as promtool's series, and its checks."""

import json
import re
import shutil

from . import spans
from .jobs import ROOT

STACK = ROOT / "exporters" / "torch_otel_exporters" / "configs" / "grafana-stack"
PROMOTED = re.search(r"attributes: \[(.*)\]", (STACK / "prometheus.yaml").read_text())[1].split(
    ", "
)


def series(requests, grows=False, keeps_peaks=True):
    """Each point under the name and labels that Prometheus' OTLP receiver gives it.

    With `grows`, the recorded run is repeated every minute. Else it begins at minute 1 and stays.
    With `keeps_peaks`, a gauge never falls back to 0, as if the job were stuck.
    """
    found = {}
    for resource, metric in spans.items(requests, "Metrics", "metrics"):
        kind = next(kind for kind in ("sum", "gauge", "histogram") if kind in metric)
        unit = {"s": "_seconds", "By": "_bytes"}.get(metric["unit"], "")
        name = metric["name"].replace(".", "_") + unit
        for point in metric[kind]["dataPoints"]:
            labels = {key: resource[key] for key in PROMOTED if key in resource}
            labels |= spans.attributes_of(point)
            text = ",".join(
                f'{k.replace(".", "_")}="{str(v).lower() if isinstance(v, bool) else v}"'
                for k, v in labels.items()
            )
            if kind == "histogram":
                for index, bound in enumerate([*point.get("explicitBounds", ()), "+Inf"]):
                    below = sum(map(int, point["bucketCounts"][: index + 1]))
                    found[f'{name}_bucket{{{text},le="{bound}"}}'] = f"0+{below}x40"
                found[f"{name}_sum{{{text}}}"] = f"0+{point['sum']:f}x40"
                found[f"{name}_count{{{text}}}"] = f"0+{point['count']}x40"
                continue
            value = float(point.get("asInt", point.get("asDouble", 0)))
            if kind == "sum":
                found[f"{name}_total{{{text}}}"] = (
                    f"0+{value:f}x40" if grows else f"_ {value:f}+0x39"
                )
            elif value or not keeps_peaks or f"{name}{{{text}}}" not in found:
                found[f"{name}{{{text}}}"] = f"_ {value:f}+0x39"
    return [{"series": name, "values": values} for name, values in found.items()]


def count(expression, minute, wanted):
    """A check that the expression has this many series."""
    samples = [{"labels": "{}", "value": wanted}]
    return {
        "expr": f"count({expression}) or vector(0)",
        "eval_time": f"{minute}m",
        "exp_samples": samples,
    }


def check(jobs, *cases):
    """Each case is series, and checks on them."""
    tests = [
        {"interval": "1m", "input_series": given, "promql_expr_test": checks}
        for given, checks in cases
    ]
    rules = {"rule_files": [str(STACK / "alerts.yaml")], "tests": tests}
    (jobs.folder / "rules.json").write_text(json.dumps(rules))
    jobs.finish(jobs.launch(shutil.which("promtool"), "test", "rules", "rules.json"))


def firing(jobs, requests, grows=False):
    """The name and rank of each alert that fires once this has gone on for half an hour."""
    query = 'count by (alertname, torch_distributed_rank) (ALERTS{alertstate="firing"})'
    checks = [{"expr": query, "eval_time": "30m", "exp_samples": []}]
    test = {
        "interval": "1m",
        "input_series": series(requests, grows, False),
        "promql_expr_test": checks,
    }
    rules = {"rule_files": [str(STACK / "alerts.yaml")], "tests": [test]}
    (jobs.folder / "rules.json").write_text(json.dumps(rules))
    # promtool can only compare, so it is told to expect none, and prints those that it got.
    result = jobs.finish(jobs.launch(shutil.which("promtool"), "test", "rules", "rules.json"), None)
    output = result.stdout + result.stderr
    assert result.returncode == 0 or "got: {" in output, output
    found = re.findall(r'alertname="(\w+)"(?:, torch_distributed_rank="(\d+)")?', output)
    return {(name, int(rank) if rank else None) for name, rank in found}


def panel_queries(run):
    """The dashboard's queries of Prometheus for one run, each with its panel's title."""
    panels = json.loads((STACK / "dashboard.json").read_text())["panels"]
    targets = ((panel["title"], target) for panel in panels for target in panel["targets"])
    return [(title, t["expr"].replace("$run", run)) for title, t in targets if "expr" in t]
