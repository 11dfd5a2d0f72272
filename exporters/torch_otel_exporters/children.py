"""Start helper processes that see the job's packages and nothing else of it."""

import errno
import os
import select
import signal
import subprocess
import sys
from typing import Any

from . import standard_library
from .descriptors import has_stderr, move_high
from .job_signals import exists, reraise_if_from_handler, suppress, with_signals_blocked

STOP_SIGNALS = frozenset(
    {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
)
STATE, PARENT, FLAGS, START_TIME, EXIT_CODE = 3, 4, 9, 22, 52  # for `stat_field`
WAKE_SIGNAL = signal.SIGURG  # ignored by default, so it is safe before a handler is set
# A child starts with every signal blocked, and keeps blocked only those that would end it.
# Its path is set first, or a file in the working folder could hide a standard module.
_BOOTSTRAP = (
    f"import sys; sys.path[:] = sys.argv.pop(2).split({os.pathsep!r}); import importlib, signal;"
    f"signal.pthread_sigmask(signal.SIG_SETMASK, {sorted(map(int, STOP_SIGNALS))});"
    "importlib.import_module(sys.argv.pop(1)).main()"
)
# Starts a command in a session of its own, writes its pid to a descriptor, and exits.
_STARTER = """import posix, sys
if pid := posix.fork():
    posix.write(int(sys.argv[1]), b"%d" % pid)
    posix._exit(0)
posix.close(int(sys.argv[1]))
posix.setsid()
posix.execv(sys.argv[2], sys.argv[2:])"""
_LONGEST_START = 30.0


def interpreter() -> str:
    """A Python like this one. In a frozen or embedding program, `sys.executable` is the program."""
    if not getattr(sys, "frozen", False):
        own = sys.executable or ""
        if any("python" in os.path.basename(path) for path in (own, os.path.realpath(own))):
            return own
        installed = "{}/bin/python{}.{}".format(sys.base_exec_prefix, *sys.version_info)
        if exists(installed):
            return installed
    raise OSError(errno.ENOEXEC, "this program is frozen or embedded, and has no Python to start")


def module_command(module: str, *arguments: str) -> list[str]:
    """A command that calls `module.main()`.

    `-S` keeps out sitecustomize, through which auto-instrumentation would trace the helper.
    """
    # The script's folder goes last, so that no file of the user's hides a module from the helper.
    path = dict.fromkeys((*standard_library.folders(), *sys.path[1:], *sys.path[:1]))
    folders = os.pathsep.join(folder or os.curdir for folder in path if isinstance(folder, str))
    return [interpreter(), "-S", "-c", _BOOTSTRAP, module, folders, *arguments]


class Child:
    """A process that we started. Unlike `Popen`, it hides no exception and has no finalizer."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        """The exit status, or None while it runs. It is 0 if the program collected it first."""
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                if pid:
                    self._status = os.waitstatus_to_exitcode(status)
            except ChildProcessError:
                reraise_if_from_handler()
                self._status = 0
        return self._status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(OSError):
                os.kill(self.pid, number)


class Detached(Child):
    """A process that is not our child, so its exit status is unknown and always reads 0."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._started = stat_field(pid, START_TIME)

    def poll(self) -> int | None:
        if self._status is None and not (
            is_alive(self.pid) and stat_field(self.pid, START_TIME) == self._started
        ):
            super().poll()  # a job that is PID 1 has adopted it, and must collect it
            self._status = 0
        return self._status


def spawn_detached(command: list[str], **options: Any) -> Child:
    """For use in a job, which may wait for any of its children, and must not meet one of ours."""

    def start() -> Child:
        reading, writing = map(move_high, os.pipe())
        with open(reading, "rb", buffering=0) as answer:
            try:
                starter = spawn(
                    [interpreter(), "-S", "-c", _STARTER, str(writing), *command],
                    **options | {"pass_fds": [writing, *options.get("pass_fds", ())]},
                )
            finally:
                os.close(writing)
            waiting = select.poll()
            waiting.register(answer)
            pid = answer.read(32) if waiting.poll(_LONGEST_START * 1000) else b""
        if not pid:
            starter.send_signal(signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(starter.pid, 0)
        if not pid:
            raise OSError(errno.ECHILD, f"{command[0]} did not start")
        return Detached(int(pid))

    return with_signals_blocked(start)


def spawn(command: list[str], **options: Any) -> Child:
    """Start a child that the signals which end a job do not reach, from its first instruction."""
    defaults: dict[str, Any] = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.DEVNULL,
        # Left closed, descriptor 2 would go to the first file that the child opens.
        "stderr": None if has_stderr() else subprocess.DEVNULL,
    }

    def start() -> Child:
        process = subprocess.Popen(command, **(defaults | options))
        process.returncode = 0  # or Python warns that it is still running
        return Child(process.pid)

    return with_signals_blocked(start)


def stat_field(pid: int | str, number: int) -> str:
    """A field of /proc/PID/stat after the name, by its number in proc(5). Empty if it is not there."""
    with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2].split()[number - 3].decode()
    return ""


def is_alive(pid: int) -> bool:
    if state := stat_field(pid, STATE):
        return state != "Z"
    with suppress(ProcessLookupError):
        with suppress(PermissionError):
            os.kill(pid, 0)
        return True
    return False


def parent_pid() -> int:
    """The process that asked for this one. A fork server's child was asked for by the server's parent."""
    parent = os.getppid()
    with suppress(OSError, ValueError):
        if _is_fork_server(parent):
            return int(stat_field(parent, PARENT))
    return parent


def _is_fork_server(pid: int) -> bool:
    """A server's children have its command line too, so they are told apart by their parent's."""
    own, parents = _command_line(pid), _command_line(stat_field(pid, PARENT))
    return b"from multiprocessing.forkserver import main" in own and own != parents


def _command_line(pid: int | str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
        return command.read()
    return b""
