"""Builds the native tap into the user's cache, in a process of its own, and loads it."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from types import ModuleType

from torch_otel_exporters import children
from torch_otel_exporters.folders import make_private_folder, private_temp_folder
from torch_otel_exporters.job_signals import reraise_if_from_handler, suppress

_SOURCES = Path(__file__).parent / "native"
_MODULE = "torch_otel_tap"
_BUILD_TIMEOUT = 600
_RETRY_FAILURE_AFTER = 3600
_SEAL_SIZE = hashlib.sha256().digest_size
_loaded: dict[Path, ModuleType] = {}


class TapUnavailable(Exception):
    """There can be no native tap here. The message says why."""


def _flags() -> list[str]:
    import torch

    root = Path(torch.__file__).parent
    # conda-forge keeps torch's headers and libraries in the prefix.
    headers = [root / "include", Path(sys.base_prefix) / "include"]
    headers.append(Path(sysconfig.get_path("include")))
    libraries = [root / "lib", Path(sys.base_prefix) / "lib"]
    return [
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        *(f"-I{folder}" for folder in headers),
        str(_SOURCES / "tap.cpp"),
        *(f"-L{folder}" for folder in libraries),
        *("-ltorch_cpu", "-lc10", "-ldl"),
    ]


def _cache_folder() -> Path:
    """A tap holds nothing private, and one that was built for an image must load for any user."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    wanted = os.environ.get("TORCH_OTEL_CACHE_DIR") or os.path.join(home, "torch-otel")
    for folder, make in (
        (wanted, functools.partial(os.makedirs, mode=0o755, exist_ok=True)),
        (os.path.join(private_temp_folder(), "cache"), make_private_folder),
    ):
        with suppress(OSError):
            make(os.path.abspath(folder))
            if os.access(folder, os.W_OK) or any(Path(folder).glob("tap-*.so")):
                return Path(folder).absolute()
    raise TapUnavailable("no cache folder can be written; set TORCH_OTEL_CACHE_DIR")


def _compiler() -> list[str] | None:
    named = shlex.split(os.environ.get("CXX", ""))
    choices = [named] if named else [["c++"], ["g++"], ["clang++"]]
    return next((choice for choice in choices if shutil.which(choice[0])), None)


def _compiler_digest(compiler: list[str]) -> str:
    """Tells the compilers of two hosts apart, without running them."""
    digest = hashlib.sha256(repr(compiler[1:]).encode())
    for path in filter(None, map(shutil.which, compiler)):
        with suppress(OSError), open(path, "rb") as file:
            digest.update(file.read(1 << 20) + str(os.path.getsize(path)).encode())
    return digest.hexdigest()[:8]


def _seal(library: Path, content: bytes) -> bytes:
    """What the builder appends to a tap. The file's name holds all that the build depends on."""
    return hashlib.sha256(library.name.encode() + content).digest()


def _is_intact(library: Path) -> bool:
    """Whether this is the very file that was built under this name. Any other can crash dlopen."""
    with suppress(OSError):
        data = library.read_bytes() if stat.S_ISREG(os.stat(library).st_mode) else b""
        return data[-_SEAL_SIZE:] == _seal(library, data[:-_SEAL_SIZE])
    return False


class TapBuild:
    """The tap for this torch and this Python. Raises TapUnavailable where there can be none."""

    def __init__(self) -> None:
        import torch

        if sys.platform != "linux" or sysconfig.get_config_var("Py_GIL_DISABLED"):
            raise TapUnavailable("it needs Linux and a Python with the GIL")
        self._extra_flags = shlex.split(os.environ.get("TORCH_OTEL_CXXFLAGS", ""))
        abi = (sysconfig.get_config_var("SOABI"), torch._C._GLIBCXX_USE_CXX11_ABI)
        key = (torch.__version__, torch.version.git_version, abi, self._extra_flags)
        libc = platform.libc_ver()
        digest = hashlib.sha256(repr((key, libc)).encode())
        for source in sorted(_SOURCES.iterdir()):
            digest.update(source.read_bytes())
        self._compiler, folder = _compiler(), _cache_folder()
        stem = f"tap-{digest.hexdigest()[:20]}"
        self.library = folder / f"{stem}-{_compiler_digest(self._compiler or [])}.so"
        if self._compiler is None or not os.access(folder, os.W_OK):  # as in a slim image
            built = filter(_is_intact, [self.library, *sorted(folder.glob(f"{stem}-*.so"))])
            self.library = next(built, self.library)
        self._log = self.library.with_suffix(".log")
        self._process: children.Child | None = None

    def start(self, retry: bool = False) -> None:
        """Begin the build if one is needed. It finishes even if this process does not."""
        if _is_intact(self.library):
            return
        if not os.access(self.library.parent, os.W_OK):
            raise TapUnavailable(f"{self.library} is damaged or missing, in a read-only cache")
        if self._compiler is None:
            raise TapUnavailable("no C++ compiler was found")
        command = [*self._compiler, *_flags(), *self._extra_flags]
        if retry:
            self._log.unlink(missing_ok=True)
        elif _failed_lately(self._log, command):
            raise TapUnavailable(f"its build failed; see {self._log}")
        builder = children.module_command(__name__, str(self.library), *command)
        self._process = children.spawn_detached(builder, stderr=subprocess.DEVNULL)

    def load(self, wait: float = 0.0) -> ModuleType | None:
        """The tap, or None while it is still being built."""
        deadline = time.monotonic() + wait
        while self._process and self._process.poll() is None:
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.02)
        if not _is_intact(self.library):
            raise TapUnavailable(f"its build failed; see {self._log}")
        if self.library not in _loaded:
            try:
                spec = importlib.util.spec_from_file_location(_MODULE, self.library)
                assert spec is not None
                _loaded[self.library] = importlib.util.module_from_spec(spec)
            except ImportError as error:
                reraise_if_from_handler()
                reason = f"it cannot be loaded ({error}); delete it to rebuild"
                raise TapUnavailable(reason) from None
        return _loaded[self.library]


def _failed_lately(log: Path, command: list[str]) -> bool:
    with suppress(OSError):
        recent = time.time() - log.stat().st_mtime < _RETRY_FAILURE_AFTER
        return recent and log.read_text(errors="replace").startswith(shlex.join(command) + "\n")
    return False


def _publish(partial: Path, library: Path) -> None:
    """On a shared file system, a host that has the library mapped crashes if the file is removed.

    So an intact one stays, and one that looks damaged from here is only moved aside.
    """
    if os.path.lexists(library) and not _is_intact(library):
        with suppress(FileNotFoundError):
            library.rename(partial.with_suffix(".damaged"))
    try:
        os.link(partial, library)
    except OSError as error:  # another host was first, or this file system has no hard links
        reraise_if_from_handler()
        if not (isinstance(error, FileExistsError) or os.path.lexists(library)):
            partial.rename(library)


def main() -> None:
    """The builder process. Of many ranks that start at once, one builds and the others wait."""
    library, command = Path(sys.argv[1]), sys.argv[2:]
    log, partial = library.with_suffix(".log"), library.with_suffix(f".{os.urandom(4).hex()}.tmp")
    with library.with_suffix(".lock").open("w") as lock:
        with suppress(OSError):  # without locks each rank builds, and the first to finish wins
            fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_intact(library) or _failed_lately(log, command):
            return
        try:
            subprocess.run(
                [*command, "-o", str(partial)],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_BUILD_TIMEOUT,
                check=True,
            )
            content = partial.read_bytes()
            partial.write_bytes(content + _seal(library, content))
            _publish(partial, library)
            log.unlink(missing_ok=True)
        except (OSError, subprocess.SubprocessError) as error:
            reraise_if_from_handler()
            output = getattr(error, "output", None) or str(error).encode()
            log.write_bytes(shlex.join(command).encode() + b"\n" + output)
        finally:
            partial.unlink(missing_ok=True)
