"""`torch-otel run`: become a command, with every Python below it set to call `instrument()`."""

import contextlib
import errno
import os
import shutil
import signal
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

from torch_otel_exporters.folders import make_private_folder, new_run_id

from .. import autostart, launch
from . import launch_watch
from .common import complain

_FOR_PYTHON = (".py", ".pyc", ".pyz", ".zip")
_HIDE_OUR_PATH = ("-I", "-E", "-S")


def run(arguments: list[str], usage: str) -> int:
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    name = arguments[0] if arguments else "-"
    if name == "-m" and arguments[1:] and not _has_module(arguments[1].partition(".")[0]):
        complain(f"there is no module named {arguments[1]}")
        return 2
    if name in ("-m", "-c") and arguments[1:]:
        return _exec(sys.executable, [*_this_python(), *arguments])
    if name.startswith("-"):
        complain(f"usage: {usage}")
        return 2
    program = shutil.which(name)
    if _is_for_this_python(name, is_command=program is not None):
        return _exec(sys.executable, [*_this_python(), *arguments])
    if program := program or shutil.which(os.path.join(os.curdir, name)):
        return _exec(program, arguments)
    problem = "there is no script named {0}, and no such command"
    complain(("{0} is not executable" if os.path.isfile(name) else problem).format(name))
    return 2


def _has_module(name: str) -> bool:
    return bool(name and (PathFinder.find_spec(name, [os.curdir]) or find_spec(name)))


def _this_python() -> list[str]:
    """With the flags that it was given, such as the `-u` that torchrun adds."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    return [sys.executable, *(flag for flag in flags if flag not in ("-m", *_HIDE_OUR_PATH))]


def _is_for_this_python(path: str, is_command: bool) -> bool:
    """Whatever a shell would run is run as the shell would, unless it is plainly a Python file."""
    if os.path.isdir(path):
        return not is_command and os.path.exists(os.path.join(path, "__main__.py"))
    if not os.path.isfile(path):
        return os.path.exists(path)  # a pipe, which must not be read twice
    first_line = b""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        first_line = file.readline(256)
    names_its_interpreter = first_line.startswith((b"#!", b"\x7fELF"))
    if path.endswith(_FOR_PYTHON):
        return not (is_command and os.sep in path and names_its_interpreter)
    if is_command or os.access(path, os.X_OK) or path.endswith(".sh"):
        return False
    return b"python" in first_line or not names_its_interpreter


def _arm_descendants() -> str | None:
    """Returns the folder of marks, unless a `run` above this one has it."""
    if launch.current(os.environ):
        return None
    name, folder = new_run_id(), ""
    with contextlib.suppress(FileNotFoundError):  # the working folder has been deleted
        folder = os.getcwd()
    started = launch.Launch(name, "" if launch.is_one_of_several(os.environ) else name, folder)
    on_path = os.path.join(os.path.dirname(autostart.__file__), "on_path")
    os.environ[launch.VARIABLE] = ":".join(started)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (on_path, os.getenv("PYTHONPATH"))))
    os.environ[launch.MARKS] = started.marks
    if output := os.environ.get("TORCH_OTEL_OUTPUT_DIR"):
        os.environ["TORCH_OTEL_OUTPUT_DIR"] = os.path.join(folder, os.path.expanduser(output))
    with contextlib.suppress(OSError):
        make_private_folder(started.marks)
    return started.marks


def _exec(program: str, arguments: list[str]) -> int:
    """With the same pid, so that signals and the exit status need no passing on."""
    if marks := _arm_descendants():
        launch_watch.start(marks)
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, arguments)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a shell takes a file with no `#!` line for its own
            os.execv("/bin/sh", ["sh", program, *arguments[1:]])
        complain(f"{arguments[0]} cannot be run ({error.strerror})")
        return 126
