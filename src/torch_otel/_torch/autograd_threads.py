"""On an accelerator, backward runs on a thread of torch's own, for the thread that called it."""

import contextvars
import functools
import os
import sys
import threading

from torch_otel_exporters import job_signals


@functools.lru_cache(maxsize=256)
def includes(native_id: int) -> bool:
    with job_signals.suppress(OSError), open(f"/proc/self/task/{native_id}/comm", "rb") as name:
        return name.read().startswith(b"pt_autograd")
    return False


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.native_id = threading.get_native_id()  # It is kept, since each read is a system call.
        self.is_one = includes.__wrapped__(self.native_id)


this_thread = _ThisThread()
os.register_at_fork(after_in_child=includes.cache_clear)
os.register_at_fork(after_in_child=this_thread.__init__)  # type: ignore[misc]


def callers_context() -> contextvars.Context | None:
    """The context of the `backward()` call that this thread works for. Older torch has none."""
    native = sys.modules["torch"]._C
    found = native._get_obj_in_tls("context") if native._is_key_in_tls("context") else None
    return found if isinstance(found, contextvars.Context) else None
