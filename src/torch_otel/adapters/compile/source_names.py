"""Tells a dictionary's key that is a name from one that is the user's data."""

import linecache
import re

from ..._torch import literals
from ..._torch.frames import FrameInfo
from ..._torch.guard_text import Place


def is_name(word: str, frame: FrameInfo | None, place: Place | None) -> bool:
    """A name is spelled in the compiled function, or in lower case in one of the files around it."""
    if frame is None or frame.circumstances is None:  # an imported log, whose source is not here
        return literals.looks_like_a_name(word)
    if word in frame.words:
        return True
    files = (
        frame.file,
        (frame.circumstances.call_site or "").rpartition(":")[0],
        place and place.file,
    )
    spelled = re.compile(rf"""['"]{re.escape(word)}['"]|\b{re.escape(word)}=""")
    sources = ("".join(linecache.getlines(file)) for file in set(files) if file)
    return literals.looks_like_a_name(word) and any(map(spelled.search, sources))
