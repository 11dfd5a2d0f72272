"""Real processes, in a folder of their own."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from . import spans

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "programs"
TIMEOUT = 600


class Jobs:
    def __init__(self, folder):
        self.folder, self.runs = folder, folder / "runs"
        (folder / "tmp").mkdir(exist_ok=True)
        self.env = {"TMPDIR": str(folder / "tmp"), "TORCH_OTEL_OUTPUT_DIR": str(self.runs)}
        self._started = []

    def launch(self, *command, env=None):
        variables = {**os.environ, **self.env, **(env or {})}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env={name: value for name, value in variables.items() if value is not None},
            text=True,
            **pipes,
        )
        self._started.append(process)
        return process

    def start(self, program, *arguments, env=None):
        """Start a file from tests/programs, named by its path there."""
        return self.launch(sys.executable, "-u", PROGRAMS / program, *arguments, env=env)

    def finish(self, process, status=0):
        """Wait for the job, and for its courier, which holds its stderr."""
        out, err = process.communicate(timeout=TIMEOUT)
        assert status is None or process.returncode == status, f"{process.returncode}\n{out}\n{err}"
        assert "internal error" not in err, err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def finish_after_courier(self, process, status=0):
        """Leave the ended job uncollected until its courier, which reads its status, has gone."""
        from .receiver import wait_for

        wait_for(lambda: self.runs.exists() and not couriers_of(process.pid))
        return self.finish(process, status)

    def run(self, program, *arguments, env=None, status=0):
        return self.finish(self.start(program, *arguments, env=env), status)

    def python(self, *arguments, env=None, status=0):
        return self.finish(self.launch(sys.executable, *arguments, env=env), status)

    def cli(self, *arguments, env=None, status=0):
        return self.python("-m", "torch_otel", *arguments, env=env, status=status)

    def start_torchrun(self, *arguments, ranks=2, env=None):
        from .receiver import free_port

        local = (
            "--nproc-per-node",
            ranks,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port(),
        )
        env = {"GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        return self.launch(
            sys.executable, "-m", "torch.distributed.run", *local, *arguments, env=env
        )

    def torchrun(self, *arguments, status=0, env=None):
        return self.finish(self.start_torchrun(*arguments, env=env), status)

    @property
    def spans(self):
        return spans.from_folder(self.runs)

    def total(self, name, labels=None):
        return spans.total(spans.requests_in(self.runs), name, labels)

    def report(self, folder=None):
        return json.loads(self.cli("report", folder or self.runs, "--json").stdout)

    def findings(self, kind=None, folder=None):
        found = self.report(folder)["findings"]
        return [finding for finding in found if kind in (None, finding["kind"])]

    def stop_all(self):
        for process in self._started:
            if process.poll() is None:
                children = psutil.Process(process.pid).children(recursive=True)
                for child in (*couriers_of(process.pid), *children):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
                process.communicate(timeout=TIMEOUT)


def couriers_of(pid):
    """Those of a process and of its descendants. A courier is no child; it names its job last."""
    jobs = {str(pid)}
    with contextlib.suppress(psutil.Error):
        jobs |= {str(child.pid) for child in psutil.Process(pid).children(recursive=True)}
    commands = {found: found.info["cmdline"] or [] for found in psutil.process_iter(["cmdline"])}
    return [
        found
        for found, command in commands.items()
        if "torch_otel_exporters.courier.main" in command and command[-1] in jobs
    ]


def our_lines(text):
    return [line for line in text.splitlines() if line.startswith("torch-otel:")]


def line_of(program, name):
    """`file:line` of the line of a program that ends with the comment `# line: name`."""
    lines = (PROGRAMS / program).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# line: {name}"))
    return f"{PROGRAMS / program}:{number}"
