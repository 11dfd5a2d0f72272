"""`torch_otel.report()`: the report on this process's run, for a terminal or a notebook."""

from torch_otel_exporters import standard_library

from . import api


class Report(str):
    """The report's text. A notebook shows the page instead."""

    page = ""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        with standard_library.preferred():
            import html

        # A frame keeps the page's styles out of the notebook's.
        style = "width:100%;height:640px;border:0;resize:vertical"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.page)}"></iframe>'


def report() -> Report:
    """Flush, and report on the run folder. Raises RuntimeError if there is none to read."""
    with standard_library.preferred():
        import subprocess
        import tempfile
        from pathlib import Path

        from torch_otel_exporters import children

    folder = api.run_folder()
    if folder is None:
        raise RuntimeError(
            "there is no run folder; call torch_otel.instrument(output_dir=...) first"
        )
    api.flush()
    # Another process does the reading, so this one neither grows nor imports the libraries.
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch, "report.html")
        command = [children.interpreter(), "-X", "utf8", "-m", "torch_otel"]
        command += ["report", folder, "--html", str(page)]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if result.returncode:
            raise RuntimeError(result.stderr.strip())
        made = Report(result.stdout.rstrip())
        made.page = page.read_text(encoding="utf-8")
    return made
