"""Every code block in the manual runs, in order, in a clean folder."""

import dataclasses
import inspect
import os
import re
import sys
import textwrap

import pytest

import torch_otel
from support.jobs import ROOT
from support.receiver import free_port
from torch_otel.core.output.options import Options

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def check_setup_command(command):
    """These install things or start containers; the nox sessions are what runs them."""
    for session in re.findall(r"nox -s (\w+)", command):
        assert f"\ndef {session}(" in (ROOT / "noxfile.py").read_text()
    for path in re.findall(r"\S+\.(?:yaml|py)\b", command):
        assert (ROOT / path).exists()


@pytest.mark.integration
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(python|sh)", page.read_text())],
    ids=lambda page: page.name,
)
def test_code_blocks(jobs, receivers, page):
    receiver = receivers().start()
    (jobs.folder / "examples").symlink_to(ROOT / "examples")
    variables = {
        "TORCH_OTEL_OUTPUT_DIR": None,
        "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}",
        "PET_MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    for language, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL):
        code = code.replace("http://127.0.0.1:4318", receiver.url)
        assert language in ("python", "sh", "text")
        assert language == "text" or ":431" not in code.replace(receiver.url, "")
        if language == "python":
            named = re.match(r"# (\w+\.py)", code)
            script = named[1] if named else "block.py"
            (jobs.folder / script).write_text(textwrap.dedent(code))
            if not named:  # a later command runs a named one
                jobs.python(script, env=variables)
        for command in code.splitlines() if language == "sh" else ():
            if command.startswith(("pip ", "./nox", "docker ")):
                check_setup_command(command)
            else:
                own = receiver.env if command.startswith("opentelemetry-instrument") else {}
                jobs.finish(jobs.launch("bash", "-c", command, env={**variables, **own}))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_every_option_is_an_argument_and_is_documented():
    names = [field.name for field in dataclasses.fields(Options)]
    objects = ["tracer_provider", "meter_provider", "span_exporter"]
    assert sorted(inspect.signature(torch_otel.instrument).parameters) == sorted(names + objects)
    assert (
        re.findall(
            r"^\| `([a-z_]+)` \|", (ROOT / "docs" / "configuration.md").read_text(), re.MULTILINE
        )
        == names
    )
