"""Which run and rank a process is, and one trace for each step of all ranks."""

import collections
import re

import pytest

from support.jobs import our_lines
from torch_otel.core.output import identity

UUID = "784a963a-50e9-4e72-9be3-04aaaea40a95"
SLURM = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "1",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_NTASKS": "8",
}
RANKS = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    ("variables", "launcher", "run_id", "restarts"),
    [
        (
            {
                **SLURM,
                "SLURM_PROCID": "0",
                **RANKS,
                "TORCHELASTIC_RUN_ID": UUID,
                "TORCHELASTIC_RESTART_COUNT": "2",
            },
            "torchrun",
            UUID,
            2,
        ),
        ({**RANKS, "TORCHELASTIC_RUN_ID": "none"}, "torchrun", None, 0),
        ({**SLURM, "SLURM_RESTART_COUNT": "1"}, "slurm", r"slurm-77\.1", 1),
        ({**MPI, "PMIX_NAMESPACE": "prterun-a-1@1"}, "openmpi", r"mpi-\w{12}", 0),
        ({**RANKS, "RAY_JOB_ID": "01000000"}, "ray", None, 0),
        (
            {**RANKS, "KUBERNETES_SERVICE_HOST": "x", "HOSTNAME": "pod-3", "JOB_UID": "u-1"},
            "kubernetes",
            "u-1",
            0,
        ),
    ],
)
def test_launchers(variables, launcher, run_id, restarts):
    found = identity.detect(None, variables)
    assert (
        found.rank,
        found.local_rank,
        found.world_size,
        found.launcher,
        found.restart_count,
    ) == (3, 1, 8, launcher, restarts)
    assert (
        found.is_shared == bool(run_id) == (found.run_id == identity.detect(None, variables).run_id)
    )
    assert re.fullmatch(run_id or ".+", found.run_id)
    assert identity.detect("mine", variables).run_id == "mine"


def test_ray_ids_differ_between_clusters(monkeypatch):
    ids = set()
    for session in ("session_2026-01-01_1", "session_2026-01-01_1", "session_2026-02-02_2"):
        monkeypatch.setattr("sys.orig_argv", [f"--raylet-name=/tmp/ray/{session}/sockets/raylet"])
        ids.add(identity.detect(None, {**RANKS, "RAY_JOB_ID": "01000000"}).run_id)
    assert len(ids) == 2


STEPS = "core/two_epochs.py"


def test_ranks_meet_in_one_trace_for_each_step_of_each_epoch_and_restart(jobs):
    for rank, restart in ((0, 0), (1, 0), (0, 1)):
        jobs.run(
            STEPS,
            env={
                "RANK": str(rank),
                "WORLD_SIZE": "2",
                "TORCH_OTEL_RUN_ID": "r",
                "TORCHELASTIC_RESTART_COUNT": str(restart),
            },
        )
    traces = collections.defaultdict(list)
    for span in jobs.spans.named("torch.step"):
        assert span.parent == ""
        traces[span.trace].append(span.name)
    assert (
        list(traces.values())
        == [["torch.step rank 0", "torch.step rank 1"]] * 4 + [["torch.step rank 0"]] * 4
    )


def test_ranks_that_cannot_agree_are_asked_for_an_id_and_traceparent_is_a_link(jobs):
    result = jobs.run(STEPS, env={**RANKS, "TRACEPARENT": f"00-{'a' * 32}-{'b' * 16}-01"})
    (line,) = our_lines(result.stderr)
    assert "TORCH_OTEL_RUN_ID" in line
    assert {(span.parent, *span.links) for span in jobs.spans} == {("", ("a" * 32, "b" * 16))}


@pytest.mark.integration
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_from_multiprocessing_learn_their_rank_after_instrument(jobs, method):
    assert (
        our_lines(jobs.run("core/late_ranks.py", method, env={"GLOO_SOCKET_IFNAME": "lo"}).stderr)
        == []
    )
    steps = jobs.spans.named("torch.step")
    assert sorted(step.resource["torch.distributed.rank"] for step in steps) == [0, 0, 1, 1]
    assert len({step.trace for step in steps}) == 2


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "4294967290"}], ids=["sbatch", "salloc"])
def test_a_process_in_no_slurm_step_is_no_rank(step):
    found = identity.detect(
        None, {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4", **step}
    )
    assert (found.rank, found.world_size, found.launcher) == (None, None, "slurm")
