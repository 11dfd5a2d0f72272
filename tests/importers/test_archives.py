"""Files as people pass them around."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pytest

from support import spans
from support.kineto_files import two_steps
from torch_otel.importers import archives
from torch_otel.importers.source import Source
from torch_otel.importers.torch_trace import log_reader

TRACE = two_steps().encode()


def tar(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, "elsewhere"
        archive.addfile(link)
    return packed.getvalue()


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


TWO = {"../outside.json": TRACE, "a/b.json.gz": gzip.compress(TRACE), "a/._b.json.gz": b"\0"}
PACKED = {
    "bz2": (bz2.compress(TRACE), 1),
    "xz": (lzma.compress(TRACE), 1),
    "zstd": (archives.zstd.compress(TRACE), 1),
    "tar": (tar(TWO), 2),
    "tgz": (gzip.compress(tar(TWO)), 2),
    "tar.zst": (archives.zstd.compress(tar(TWO)), 2),
    "zip": (zipped(TWO), 2),
    "zip in tar": (tar({"inner.zip": zipped(TWO)}), 2),
}


@pytest.mark.parametrize("kind", PACKED)
def test_every_packing_gives_the_same_spans_and_writes_nothing_else(jobs, kind):
    (jobs.folder / "in").mkdir()
    content, files = PACKED[kind]
    (jobs.folder / "in" / "download").write_bytes(content)
    assert jobs.cli("import", "in/download").stderr == ""
    assert len(jobs.spans.named("torch.step")) == 2 * files
    assert len(jobs.spans.named("triton_fused")) == 2 * files
    assert {path.name for path in jobs.folder.iterdir()} == {"in", "runs", "tmp"}


def nested(layers):
    return gzip.compress(nested(layers - 1)) if layers else TRACE


BLANK = b'{"traceEvents": [' + b" " * (40 << 20)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: zipped({"a": BLANK, "b": TRACE}), "more than 500 times its size"),
        (lambda: archives.zstd.compress(tar({".hidden": BLANK})), "more than 500 times its size"),
        (lambda: nested(9), "layers deep"),
        (lambda: zipped(TWO)[:-30], "zip data ends early or is damaged"),
        (lambda: tar({}), "no files in it"),
        (lambda: zipped({"notes.txt": b"hello"}), "download/notes.txt: it is neither"),
    ],
)
def test_a_bad_archive_is_refused_in_one_line(jobs, make, cause):
    (jobs.folder / "download").write_bytes(make())
    (line,) = jobs.cli("import", "download", status=1).stderr.splitlines()
    assert cause in line


def log_lines(name):
    event = {"name": name, "ts": 1_767_189_312_000_000, "ph": "B", "args": {}}
    head = 'V1231 13:55:12.000000 7 torch/_dynamo/utils.py:1] {"chromium_event": {}}'
    return [head, *(f"\t{line}" for line in json.dumps(event, indent=1).splitlines())]


@pytest.mark.parametrize(
    ("prefix", "ranks"),
    [
        ("{rank}: ", [0, 1]),
        ("[rank{rank}]:", [0, 1]),
        ("[1,{rank}]<stderr>:", [0, 1]),
        ("[default{rank}]:", [None, None]),
        ("2026-01-02T03:04:05.{line:06}Z worker-{rank} ", [None, None]),
    ],
)
def test_a_log_with_prefixed_and_mixed_lines_gives_each_ranks_records(tmp_path, prefix, ranks):
    pairs = enumerate(zip(log_lines("first"), log_lines("second"), strict=True))
    mixed = [
        prefix.format(rank=r, line=n) + text for n, pair in pairs for r, text in enumerate(pair)
    ]
    (tmp_path / "log").write_text("\n".join(["starting", *mixed]))
    source = Source(tmp_path / "log")
    logs = log_reader.read(source)
    assert [[record.content.name for record in log.records] for log in logs] == [
        ["first"],
        ["second"],
    ]
    assert [log.rank for log in logs] == ranks and source.warnings == []


def shuffled(node):
    if isinstance(node, dict):
        return {k: v[::-1] if k == "attributes" else shuffled(v) for k, v in reversed(node.items())}
    return list(map(shuffled, node)) if isinstance(node, list) else node


@pytest.mark.parametrize("indent", [None, 2])
def test_report_and_diff_read_a_collectors_file_export(jobs, indent):
    (jobs.folder / "trace.json").write_bytes(TRACE)
    jobs.cli("import", "trace.json")
    foreign = {"resourceSpans": [{"scopeSpans": [{"spans": [{"name": "GET /", "status": {}}]}]}]}
    requests = [foreign, *spans.requests_in(jobs.runs)]
    text = "".join(json.dumps(shuffled(request), indent=indent) + "\n" for request in requests)
    (jobs.folder / "export.json.zst").write_bytes(archives.zstd.compress(text.encode()))
    ours, theirs = (
        json.loads(jobs.cli("report", path, "--json").stdout) | {"folder": None}
        for path in (jobs.runs, "export.json.zst")
    )
    assert ours == theirs and ours["steps"] == 2
    assert "No regressions" in jobs.cli("diff", jobs.runs, "export.json.zst").stdout
