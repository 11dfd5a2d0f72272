"""A container with no compiler: the steps of examples/Dockerfile, and a job without them."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from support import spans
from support.jobs import PROGRAMS, ROOT, line_of, our_lines

DOCKERFILE = (ROOT / "examples" / "Dockerfile").read_text()


@pytest.fixture
def image():
    """Other users cannot enter pytest's own temporary folder."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def as_user(user, image):
    """A Python in root's home is hidden from other users, so its folder gets a twin that is not."""
    python, home = shlex.quote(sys.base_prefix), shlex.quote(str(Path.home()))
    script = f'exec setpriv --reuid {user} --regid {user} --clear-groups "$@"'
    if Path(sys.base_prefix).is_relative_to(Path.home()):
        (image / "python").mkdir()
        script = (
            f"mount --bind {python} {image}/python && mount -t tmpfs -o mode=755 none {home} && "
            f"mkdir -p {python} && mount --bind {image}/python {python} && {script}"
        )
    return shutil.which("unshare"), "--mount", "sh", "-c", script, "-"


@pytest.mark.integration
def test_a_tap_from_the_build_stage_loads_for_a_user_with_no_compiler_and_no_home(
    jobs, receivers, image
):
    if os.geteuid() or jobs.finish(jobs.launch("unshare", "--mount", "true"), None).returncode:
        pytest.skip("needs root, to become another user")
    name, cache = re.search(r"^ENV (\w+)=(\S+)", DOCKERFILE, re.MULTILINE).groups()
    command = re.search(r"^RUN torch-otel (.*)", DOCKERFILE, re.MULTILINE)[1]
    assert f"COPY --from=build {cache} {cache}\n" in DOCKERFILE
    jobs.cli(*command.split(), env={name: str(image / "build")})
    shutil.copytree(image / "build", image / "cache")
    program, receiver = shutil.copy(PROGRAMS / "calls/two_calls.py", image), receivers().start()
    (image / "tmp").mkdir()
    (image / "tmp").chmod(0o1777)
    variables = {
        name: image / "cache",
        "HOME": "/nonexistent",
        "PATH": "/nonexistent",
        "USER": "job",
    }
    variables |= {"TMPDIR": image / "tmp", "TORCH_OTEL_EXIT_TIMEOUT": 120, **receiver.env}
    user = re.search(r"^USER (\d+)", DOCKERFILE, re.MULTILINE)[1]
    bare = "env", "-i", "-C", image, *(f"{key}={value}" for key, value in variables.items())
    result = jobs.finish(jobs.launch(*as_user(user, image), *bare, sys.executable, program))
    assert our_lines(result.stderr) == [] and receiver.spans.named("torch.cache_lookup")
    assert spans.total(receiver.requests, "torch_otel.missing") == 0


@pytest.mark.integration
def test_without_a_compiler_the_straggler_and_the_stall_still_have_their_lines(jobs):
    program = "reporting/two_pods.py"
    variables = {"CXX": "/nonexistent", "TORCH_OTEL_CACHE_DIR": str(jobs.folder / "cache")}
    variables |= {"WORLD_SIZE": "2", "TORCH_OTEL_RUN_ID": "slim", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [jobs.start(program, jobs.folder / "meet", env=variables | {"RANK": r}) for r in "10"]
    for rank in ranks:
        (line,) = our_lines(jobs.finish(rank).stderr)
        assert "waits for collectives" in line and "are not measured" in line
    found = {(f["kind"], f["rank"], f["location"]) for f in jobs.findings()}
    assert ("slow_steps", 0, line_of(program, "fetch")) in found
    assert ("straggler", 1, line_of(program, "work")) in found
    assert jobs.total("torch_otel.missing", {"feature": "collectives"}) == 2
