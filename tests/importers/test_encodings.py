"""Every command reads UTF-8 with a byte order mark, UTF-16 and UTF-32 as it reads plain UTF-8."""

import gzip
import json

import pytest

from support.kineto_files import document, event
from torch_otel import schema
from torch_otel.importers import source
from torch_otel.importers.kineto import kineto_reader
from torch_otel.importers.source import Source
from torch_otel.importers.torch_trace import log_reader
from torch_otel.reporting.run_folder import read_run
from torch_otel_exporters.otlp import otlp_json
from torch_otel_exporters.records import SpanRecord

# In UTF-16 and UTF-32, U+010A holds a newline's byte. U+2028 ends a line only for `splitlines`.
NAME = "größe_\u010a_\U0001f525_\u2028_x"
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
MARKED = [("\ufeff", encoding) for encoding in ["utf-8", *WIDE]]
UNMARKED = [("", encoding) for encoding in ["utf-8", *WIDE]]


@pytest.fixture(params=MARKED + UNMARKED, ids=lambda form: form[1] + "-bom" * len(form[0]))
def encode(request):
    mark, encoding = request.param
    return lambda text: (mark + text).encode(encoding)


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_kineto_trace(tmp_path, monkeypatch, encode, pack):
    monkeypatch.setattr(source, "CHUNK", 501)  # odd, so that chunks end inside characters
    trace = json.loads(document([event("cpu_op", NAME, 10 * i + 1, 5) for i in range(200)]))
    (tmp_path / "trace").write_bytes(pack(encode(json.dumps(trace, ensure_ascii=False))))
    opened = Source(tmp_path / "trace")
    assert opened.kind == source.KINETO
    assert [found.name for found in kineto_reader.read(opened).events] == [NAME] * 200
    assert opened.warnings == []


def test_a_torch_trace_log(tmp_path, encode):
    payload = json.dumps({"ph": "B", "name": NAME, "ts": 1.7e15}, ensure_ascii=False)
    log = f'V1114 22:13:20.000000 1 utils.py:1] {{"chromium_event": {{}}}}\r\n\t{payload}\r\n'
    (tmp_path / "log").write_bytes(encode(log))
    opened = Source(tmp_path / "log")
    assert opened.kind == source.TORCH_TRACE
    (record,) = log_reader.read(opened)[0].records
    found = record.content
    assert (found.phase, found.name, found.time, found.fields) == ("B", NAME, 17 * 10**17, {})


def test_a_trace_without_events_has_an_exception_of_its_own(tmp_path, encode):
    (tmp_path / "trace").write_bytes(encode(document([])))
    with pytest.raises(kineto_reader.EmptyTrace):
        kineto_reader.read(Source(tmp_path / "trace"))


def compile_line(number):
    span = SpanRecord(1, number, 0, schema.COMPILE, 0, 10**9, {schema.FUNCTION: NAME})
    return otlp_json.dumps(otlp_json.spans_request({}, [span])).decode()


def write_run(folder, content):
    folder.mkdir()
    (folder / "traces.v1.jsonl").write_bytes(content)
    return folder


def test_a_run_folder_loses_only_its_torn_lines(jobs, receivers, encode):
    lines = [compile_line(1), compile_line(2)[:90], compile_line(3), compile_line(4)]
    folder = write_run(jobs.folder / "run", encode("\r\n".join(lines))[:-5])
    plain = write_run(jobs.folder / "plain", f"{lines[0]}\n{lines[2]}\n".encode())

    report = jobs.report(folder)
    assert [(f["name"], f["compiles"]) for f in report["functions"]] == [(NAME, 2)]
    assert report["warnings"] == ["traces.v1.jsonl: 2 torn or damaged lines were left out"]

    (change,) = json.loads(jobs.cli("diff", plain, folder, "--json").stdout)["changes"]
    assert (change["before"], change["after"]) == (2.0, 2.0)

    receiver = receivers("http/protobuf").start()
    assert "2 torn" in jobs.cli("send", folder, env=receiver.env).stderr
    assert {int(span.id, 16): span[schema.FUNCTION] for span in receiver.spans} == {
        1: NAME,
        3: NAME,
    }


@pytest.mark.parametrize(
    ("encoding", "invalid"),
    [("utf-8", b"\xff\xc3"), ("utf-16-le", b"\x00\xd8"), ("utf-32-be", b"\xff\xff\xff\xff")],
)
def test_a_line_of_invalid_bytes_loses_only_itself(jobs, encoding, invalid):
    before, after = f"\ufeff{compile_line(1)}\n", f"\n{compile_line(2)}\n"
    folder = write_run(jobs.runs, before.encode(encoding) + invalid + after.encode(encoding))
    report = jobs.report(folder)
    assert report["compiles"] == 2
    assert report["warnings"] == ["traces.v1.jsonl: 1 torn or damaged lines were left out"]


@pytest.mark.parametrize("damage", [b"\0", b"\0" * 3, b"\0" * 20_000, b"{" + b"\0" * 99], ids=len)
def test_nul_bytes_that_a_crash_left_in_the_first_line_lose_only_that_line(tmp_path, damage):
    content = damage + f"{compile_line(1)}\n{compile_line(2)}\n\ufeff{compile_line(3)}\n".encode()
    run = read_run(write_run(tmp_path / "run", content))
    assert [int(row.id, 16) for _, row in run.rows(schema.COMPILE)] == [2, 3]
    assert run.warnings == ["traces.v1.jsonl: 1 torn or damaged lines were left out"]
