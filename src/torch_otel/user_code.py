"""Tells the user's own code from Python's, a library's and ours."""

import functools
import os
import re
import sys

OUR_FOLDER = os.path.dirname(__file__) + os.sep
_NOT_THE_USERS = (os.path.dirname(os.__file__) + os.sep, OUR_FOLDER, "<")
_LAUNCHERS = ("torch-otel", "torchrun")
# The standard library of the Python that made a run, and the code that Inductor writes.
_NOT_BY_THE_USER = r"/lib/python3\.\d+t?/|/\w\w/c\w{51}\.py$"


@functools.lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    folder, name = os.path.split(file)
    is_a_library = "-packages" + os.sep in file or file.startswith(_NOT_THE_USERS)
    is_a_command = name in _LAUNCHERS or folder == os.path.dirname(sys.executable or "<")
    return not (is_a_library or is_a_command or re.search(_NOT_BY_THE_USER, file))
