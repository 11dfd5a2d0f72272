"""The fixes that several findings about lost time share. A test applies each."""

from ...watchdog.samples.sites import Site

REMOVE_COLLECTION = (
    "Remove this `gc.collect()` from the loop. A tensor is freed as soon as nothing refers to it, "
    "and Python still collects cycles by itself."
)
FREEZE = (
    "If most objects are made before training, call `gc.freeze()` just before the loop, "
    "so that collections no longer go through them."
)
NO_ANOMALY_MODE = (
    "Remove `set_detect_anomaly(True)` or `detect_anomaly()`, which are meant for debugging."
)
SAVE_LESS_OFTEN = "Save less often."
TIME_THE_DEVICE = (
    "Let the steps be timed on the device. That needs our C++ extension, which `torch-otel doctor` "
    "checks, and `device_time` must not be turned off."
)


def fix_for(reason: str, site: Site | None) -> str | None:
    if site and site.collects_garbage:
        return REMOVE_COLLECTION
    return {"gc": FREEZE, "checkpoint": SAVE_LESS_OFTEN}.get(reason)
