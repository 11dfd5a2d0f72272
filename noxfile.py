"""`./nox` sets up and runs the tests. `./nox -l` lists the rest."""

import os
import shutil
from pathlib import Path

import nox

nox.options.sessions = ["tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

TORCH = "torch==2.13.0"
FRAMEWORKS = (
    "transformers",
    "accelerate",
    "lightning",
    "fastapi",
    "uvicorn",
    "opentelemetry-distro",
)
OLDEST_OTEL = [f"opentelemetry-{name}==1.30.0" for name in ("api", "sdk", "exporter-otlp")]
CONDA = {"venv_backend": "micromamba|mamba|conda", "venv_params": ["-c", "conda-forge"]}
CORE_TESTS = ("-m", "not integration and not backends and not sanitizers and not launchers")


def install(session: nox.Session, *packages: str) -> None:
    """Everything runs against a wheel built from this checkout, as a user would have it."""
    session.install(*packages, ".[dev]")
    session.install("--force-reinstall", "--no-deps", ".")


def pytest(session: nox.Session, *arguments: str) -> None:
    session.run("python", "-m", "pytest", "-q", "-n", "2", *arguments, *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """The whole suite on the default torch."""
    install(session, TORCH, *FRAMEWORKS)
    # Torch acts differently where Triton is installed, so only the tests of Triton see it.
    folder = session.env["TEST_TRITON_FOLDER"] = str(session.cache_dir.resolve() / "triton")
    if not os.path.isdir(folder):
        session.install("--no-deps", "--target", folder, "triton")
    pytest(session)


@nox.session
def fast(session: nox.Session) -> None:
    """The tests that start no job and use no Inductor: under two minutes on two cores."""
    install(session, TORCH)
    pytest(session, "-m", "not slow")


@nox.session
def demo(session: nox.Session) -> None:
    """Two ranks with a recompile, a slow rank and an input stall, and their report."""
    session.install(TORCH, "numpy", ".")
    session.run("python", "examples/demo.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, types, layers, and that docs/telemetry.md matches the schema."""
    session.install("-e", ".", "--no-deps")
    dependencies = nox.project.load_toml()["project"]["dependencies"]
    session.install(*(name for name in dependencies if not name.startswith("torch")), "pytest")
    session.install(
        "ruff",
        "mypy",
        "import-linter",
        "types-grpcio",
        "types-protobuf",
        "types-requests",
        "types-tqdm",
    )
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", "--strict")
    session.run("lint-imports")
    session.run("python", "docs/make_reference.py", "--check")


@nox.session(python="3.10", **CONDA)
def oldest(session: nox.Session) -> None:
    """The oldest torch, Python and OpenTelemetry SDK. PyPI has no small build of this torch."""
    session.conda_install("pytorch-cpu=2.8.0", channel="conda-forge")
    install(session, *OLDEST_OTEL, "transformers")
    pytest(session, *CORE_TESTS)


@nox.session(**CONDA)
@nox.parametrize(
    "python,torch", [("3.12", "2.9.1"), ("3.12", "2.10.0"), ("3.11", "2.12.1"), ("3.13", "2.14.1")]
)
def between(session: nox.Session, torch: str) -> None:
    """The other releases that conda-forge has."""
    session.conda_install(f"pytorch-cpu={torch}", channel="conda-forge")
    install(session, "transformers")
    pytest(session, *CORE_TESTS)


@nox.session(**CONDA)
@nox.parametrize("python,torch", [("3.11", "2.11.0"), ("3.11", "2.15.0"), ("3.14", "2.16.0")])
def newest(session: nox.Session, torch: str) -> None:
    """The newest torch and Python, 2.15 and 2.11. These are CUDA builds of several gigabytes."""
    install(session, f"torch=={torch}", "transformers")
    pytest(session, *CORE_TESTS)


@nox.session
def backends(session: nox.Session) -> None:
    """Jaeger, otel-tui and promtool; with `-- --mlflow`, MLflow too. Needs tmux and Chromium."""
    install(session, TORCH)
    tools = Path(session.virtualenv.location, "tools")
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not (tools / "bin" / "otel-tui").exists():
        if conda is None:
            session.error("the backends come from conda-forge; install micromamba")
        packages = ("jaeger-all-in-one", "otel-tui", "docker-compose")
        session.run(
            conda, "create", "-qy", "-p", tools, "-c", "conda-forge", *packages, external=True
        )
    folders = [tools / "bin"]
    if "--mlflow" in session.posargs:
        session.posargs.remove("--mlflow")
        mlflow = Path(session.virtualenv.location, "mlflow")
        session.run("python", "-m", "venv", mlflow)
        session.run(str(mlflow / "bin" / "pip"), "install", "-q", "mlflow", external=True)
        folders.append(mlflow / "bin")
    session.env["PATH"] = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    pytest(session, "-m", "backends")


@nox.session
def launchers(session: nox.Session) -> None:
    """Slurm, Open MPI, Ray, Accelerate and VictoriaMetrics, for real. Needs Debian, and root."""
    install(session, TORCH, *FRAMEWORKS, "ray[train]")
    tools = Path(session.virtualenv.location, "tools")
    session.run("bash", ".ci/install-launchers", str(tools), external=True)
    session.env["PATH"] = os.pathsep.join([str(tools / "usr" / "bin"), os.environ["PATH"]])
    session.env["RAY_USAGE_STATS_ENABLED"] = "0"
    # Slurm, MPI and Ray listen on every interface, so they get a network with loopback alone.
    # Slurm finds no IPv4 there without a second address, and Open MPI no network with one.
    plain, slurm = "ip link set lo up", "slurm or scancel or batch_script"
    files = ("tests/test_launchers.py", "tests/exporters/test_metric_stores.py")
    for network, chosen in (
        (plain, f"not ({slurm})"),
        (f"{plain} && ip addr add 127.0.0.2/8 dev lo", slurm),
    ):
        apart = ("unshare", "--net", "sh", "-c", f'{network} && exec "$@"', "-")
        tests = (f"{session.bin}/python", "-m", "pytest", "-q", "-m", "", "-k", chosen, *files)
        session.run(*apart, *tests, *session.posargs, external=True)


@nox.session
def gpu(session: nox.Session) -> None:
    """All that needs a GPU, in under ten minutes. Without a registry, run benchmarks/on_gpu.py."""
    install(session, "torch", "transformers")
    session.run("python", "benchmarks/on_gpu.py", *session.posargs)


@nox.session
def sanitizers(session: nox.Session) -> None:
    """The tap under AddressSanitizer, UBSan and ThreadSanitizer."""
    install(session, TORCH)
    pytest(session, "-m", "sanitizers")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """The overhead table; or `-- NAME [args]` for another file in benchmarks/."""
    name, *arguments = session.posargs or ["overhead"]
    extras = dict.fromkeys(("importing", "gpu_agreement"), ("HolisticTraceAnalysis", "pandas<3"))
    extras["overhead"] = ("transformers", "torchtel", "traceml-ai")
    extras["dynamo_tests"] = ("expecttest",)
    install(session, TORCH, *extras.get(name, ()))
    session.run("python", f"benchmarks/{name}.py", *arguments)
