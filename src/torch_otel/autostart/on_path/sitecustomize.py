"""Runs at the start of every Python below `torch-otel run`, whatever its version or packages.

It imports nothing until the program looks for torch, and its syntax is also that of Python 2.
"""

import os
import sys


class _FirstLookForTorch:
    """A finder that loads torch-otel when it is asked for torch, and then leaves the rest to it."""

    has_looked = False

    def find_spec(self, name, path=None, target=None):  # type: (str, object, object) -> object
        if name != "torch" or self.has_looked:
            return None
        self.has_looked = True
        try:
            __import__("torch_otel.autostart").autostart.arm()
        except (ImportError, SyntaxError):
            sys.stderr.write(
                "torch-otel: this version is not installed for " + sys.executable + "\n"
            )
            return None
        return sys.meta_path[0].find_spec(name, None)


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if sys.version_info >= (3, 10):  # noqa: UP036
        sys.meta_path.insert(0, _FirstLookForTorch())  # type: ignore[arg-type]
        try:
            mark = os.path.join(os.environ["TORCH_OTEL_LAUNCH_MARKS"], "python")
            os.close(os.open(mark, os.O_CREAT, 0o600))
        except (KeyError, OSError):
            pass
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the user's own
    except ImportError as error:
        sys.modules[__name__] = ours
        if getattr(error, "name", __name__) != __name__:
            raise


_start()
