import getpass
import os
import sys
import tempfile

import pytest
from hypothesis import settings

import torch_otel
from support import devices, recordings, spans, tiers
from support.jobs import ROOT, Jobs
from support.receiver import Receiver
from torch_otel import safety, schema

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("quick")

for name in [name for name in os.environ if name.startswith(("OTEL_", "TORCH_OTEL_"))]:
    if name not in ("TORCH_OTEL_CACHE_DIR", "TORCH_OTEL_CXXFLAGS"):
        del os.environ[name]
# Each job has a temporary folder of its own, but a cold Inductor cache costs half a minute.
os.environ.setdefault(
    "TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"
)
os.environ["OMP_NUM_THREADS"] = "1"
DECLARED = {entry.name for section in schema.SECTIONS.values() for entry in section}
# The default of 3 s is too little for a courier on a busy machine. A job waits no longer than it
# must, so this costs time only where an endpoint is down at the exit; such a test unsets it.
EXIT_TIMEOUT = 30


def pytest_itemcollected(item):
    if tiers.is_slow(item):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def native_tap():
    from torch_otel._torch.tap_build import TapBuild

    build = TapBuild()
    build.start(retry=True)
    assert build.load(wait=600)


@pytest.fixture(autouse=True)
def no_swallowed_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    safety.errors.clear()
    safety._said.clear()
    yield
    torch_otel.uninstrument()
    if "torch._dynamo" in sys.modules:
        sys.modules["torch._dynamo"].reset()
        sys.modules["torch._dynamo.utils"].clear_compilation_metrics()
    assert not safety.errors


@pytest.fixture
def jobs(tmp_path):
    started = Jobs(tmp_path)
    started.env["TORCH_OTEL_EXIT_TIMEOUT"] = str(EXIT_TIMEOUT)
    yield started
    started.stop_all()


@pytest.fixture(params=["sim", "cuda"])
def device(request, jobs):
    """With TEST_RECORD_TO set, what the test's job wrote is saved there."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if request.param == "sim":
        if torch.__version__ < (2, 13) or torch.cuda.is_available():
            pytest.skip("the test device needs torch 2.13, and to be the only accelerator")
        jobs.env |= devices.simulated_env()
    failures = request.session.testsfailed
    yield request.param
    if (folder := os.environ.get("TEST_RECORD_TO")) and jobs.runs.exists():
        recordings.save(jobs, folder, request.node.name, request.session.testsfailed == failures)


@pytest.fixture
def receivers():
    made = []

    def make(*arguments, **options):
        made.append(Receiver(*arguments, **options))
        return made[-1]

    yield make
    for receiver in made:
        receiver.stop()


@pytest.fixture(params=["http/protobuf", "grpc"])
def receiver(request, receivers):
    return receivers(request.param).start()


class Recording:
    """Instruments this process, with a real courier writing a run folder."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, **options):
        if "endpoint" not in options:  # a test's receiver stops before its session does
            options.setdefault("exit_timeout", EXIT_TIMEOUT)
        torch_otel.instrument(output_dir=self.folder, **options)
        return self

    @property
    def spans(self):
        assert torch_otel.flush(120)
        found = spans.from_folder(self.folder)
        used = {key for span in found for key in (*span.attributes, *span.resource)}
        assert {key for key in used if key.startswith("torch")} <= DECLARED
        return found

    def total(self, name, labels=None):
        assert torch_otel.flush(120)
        return spans.total(spans.requests_in(self.folder), name, labels)

    def lookups(self):
        results = ("hit", "miss", "eager")
        return {
            r: self.total("torch.cache_lookup.calls", {"torch.cache_lookup.result": r})
            for r in results
        }


@pytest.fixture
def record(jobs):
    return Recording(jobs.runs)


@pytest.fixture(scope="session")
def corpus():
    folder = ROOT.parent / "shared" / "corpus"
    folder = type(folder)(os.environ.get("TRACE_CORPUS", folder))
    if not (folder / "expected.json").exists():
        pytest.skip("the corpus of recorded traces is not here")
    return folder
