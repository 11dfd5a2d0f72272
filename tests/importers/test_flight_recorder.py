"""Flight recorder dumps, and who waits for whom in them."""

import bz2
import gzip
import json
import lzma
import os
import pickle
import shutil
import tarfile

import pytest

from torch_otel.importers.archives import zstd


def dump(*calls):
    """A rank that has finished collective 6, and has these in flight."""
    entries = [
        {
            "process_group": ("0", "default_pg"),
            "collective_seq_id": number,
            "profiling_name": f"nccl:{name}",
            "time_created_ns": 1_800_000_000 * 10**9 + number,
            "input_sizes": [[4]],
            "retired": number == 6,
        }
        for number, name in enumerate(("all_reduce", *calls), 6)
    ]
    return {"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1, 2, 3]"}}, "entries": entries}


def findings(jobs, dumps, encode=pickle.dumps):
    for rank, content in dumps.items():
        (jobs.folder / f"trace_{rank}").write_bytes(encode(content))
    jobs.cli("import", *(f"trace_{rank}" for rank in dumps), "--output-dir", jobs.runs)
    return jobs.findings()


@pytest.mark.parametrize(
    "encode",
    [
        pickle.dumps,
        lambda value: json.dumps(value).encode(),
        lambda value: json.dumps(value, indent=1).encode("utf-16"),
    ],
    ids=["pickle", "json", "utf-16"],
)
def test_the_rank_with_nothing_in_flight_is_named(jobs, encode):
    (finding,) = findings(jobs, {0: dump("all_reduce"), 1: dump(), 3: dump("all_reduce")}, encode)
    assert (finding["kind"], finding["rank"], finding["waiting_ranks"]) == ("hang", 1, [0, 3])


def test_a_rank_without_a_dump_is_mentioned_and_not_blamed(jobs):
    (finding,) = findings(jobs, dict.fromkeys((0, 1, 3), dump("all_reduce")))
    assert (finding["rank"], finding["missing_ranks"]) == (None, [2])


def test_a_mismatch_names_both_calls(jobs):
    (finding,) = findings(
        jobs, {0: dump("all_reduce"), 1: dump("broadcast"), 2: dump("all_reduce")}
    )
    assert (finding["kind"], finding["rank"]) == ("collective_mismatch", 1)
    assert [call["operation"] for call in finding["calls"]] == ["broadcast", "all_reduce"]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("trace_0", pickle.dumps({**dump(), "extra": MakesAFolder()}), "names posix.mkdir"),
        ("trace_0", pickle.dumps(dump())[:-20], "damaged"),
        ("trace_0", pickle.dumps([1]), "no flight recorder dump"),
        ("trace", pickle.dumps(dump()), "its name must end in it"),
    ],
    ids=["class", "cut", "other", "no rank"],
)
def test_a_bad_dump_is_refused_with_its_cause(jobs, name, content, message):
    (jobs.folder / name).write_bytes(content)
    assert message in jobs.cli("import", name, status=1).stderr
    assert not (jobs.folder / "made").exists()


@pytest.mark.parametrize(
    ("name", "culprits"), [("gpu_error_1st", [12, 14]), ("lock_gil_1st", [9, 14])]
)
def test_dumps_from_real_gpus_get_their_published_answers(jobs, corpus, name, culprits):
    jobs.cli(
        "import", *(corpus / "flight_recorder" / name).glob("_dump_*"), "--output-dir", jobs.runs
    )
    assert [(f["kind"], f["rank"]) for f in jobs.findings()] == [
        ("hang", rank) for rank in culprits
    ]


@pytest.mark.parametrize("packing", ["tar", "gztar", "zip", "gz", "bz2", "xz", "zst"])
def test_packed_dumps_keep_their_ranks(jobs, packing):
    folder = jobs.folder / "dumps"
    folder.mkdir()
    compress = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}.get(packing)
    for rank, content in {0: dump("all_reduce"), 1: dump() | {"entries": []}}.items():
        if compress:
            (folder / f"trace_{rank}.{packing}").write_bytes(
                compress.compress(pickle.dumps(content))
            )
        else:
            (folder / f"trace_{rank}").write_bytes(pickle.dumps(content))
    given = folder if compress else shutil.make_archive("all", packing, folder)
    jobs.cli("import", given, "--output-dir", jobs.runs)
    assert [(f["rank"], f["waiting_ranks"]) for f in jobs.findings()] == [(1, [0])]


@pytest.mark.parametrize(
    ("damage", "imported"),
    [
        (lambda data, at: data[:at], "1 file"),
        (lambda data, at: data[: at + 100], "1 file"),
        (lambda data, at: data[: at + 10] + b"X" + data[at + 11 :], "2 files"),
    ],
    ids=["cut before a header", "cut in a header", "wrong byte in a header"],
)
def test_a_damaged_tar_is_named_and_the_rest_is_read(jobs, damage, imported):
    path = jobs.folder / "all.tar"
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for rank in range(3):
            (jobs.folder / "dump").write_bytes(pickle.dumps(dump()))
            archive.add(jobs.folder / "dump", f"trace_{rank}")
    with tarfile.open(path) as archive:
        second = archive.getmembers()[1].offset
    path.write_bytes(damage(path.read_bytes(), second))
    result = jobs.cli("import", path, status=1)
    assert "ends early or is damaged" in result.stderr and f"from {imported}" in result.stdout


def batch(number, is_done):
    """As the older NCCL backend records it: the send itself is never retired."""
    common = dump()["entries"][0] | {"is_p2p": True, "p2p_seq_id": number}
    return [
        common | {"profiling_name": "nccl:send 0->1", "retired": False},
        common | {"profiling_name": "nccl:coalesced", "retired": is_done},
    ]


def test_only_the_sends_of_an_unfinished_batch_are_in_flight(jobs):
    finished = [entry for number in range(40) for entry in batch(number, True)]
    dumps = {
        rank: dump() | {"entries": finished + batch(40, False) * (rank != 1)} for rank in range(4)
    }
    (finding,) = findings(jobs, dumps)
    assert finding["rank"] == 1 and finding["message"].endswith("wait for it in send.")


def test_a_coalesced_collective_after_a_send_is_in_flight(jobs):
    send = batch(1, True)[0] | {"retired": True}
    stuck = dump("allreduce_coalesced")["entries"][1] | {"p2p_seq_id": 1}
    dumps = {rank: dump() | {"entries": [send, stuck][: 2 - (rank == 1)]} for rank in range(4)}
    assert [finding["rank"] for finding in findings(jobs, dumps)] == [1]
