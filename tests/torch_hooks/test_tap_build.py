"""Building the native tap on first use, and doing without it."""

import pytest

from support.jobs import our_lines
from support.models import FIRST_COMPILE_LOOKS_UP

TWO_CALLS = "calls/two_calls.py"


@pytest.mark.parametrize("compiler", ["/nonexistent/c++", "false"])
def test_without_a_working_compiler_one_line_says_so(jobs, compiler):
    result = jobs.run(
        TWO_CALLS, env={"CXX": compiler, "TORCH_OTEL_CACHE_DIR": str(jobs.folder / "cache")}
    )
    (line,) = our_lines(result.stderr)
    assert "C++ extension is not available" in line
    assert len(jobs.spans.named("torch.pregraph_bytecode")) == 2


def test_ranks_that_start_at_once_share_one_build_and_their_first_run_is_complete(jobs):
    cache = jobs.folder / "cache"
    counter = jobs.folder / "cxx"
    counter.write_text(f'#!/bin/sh\necho >> {jobs.folder}/builds\nexec g++ "$@"\n')
    counter.chmod(0o755)
    variables = {
        "TORCH_OTEL_CACHE_DIR": str(cache),
        "CXX": str(counter),
        "TORCH_OTEL_TAP_WAIT": "500",
    }
    for process in [jobs.start(TWO_CALLS, env=variables) for _ in range(2)]:
        jobs.finish(process)
    assert (jobs.folder / "builds").read_text() == "\n"
    assert len(jobs.spans.named("torch.cache_lookup")) == 2 * (1 + FIRST_COMPILE_LOOKS_UP)
