"""The pieces of the text in which Dynamo describes a guard."""

import keyword
import re
from typing import NamedTuple

_ENTRY = re.compile(r"\s*(!?\d+(?:/\d+){0,2}(?:_\d+)?|None): ")
_COMMENT = re.compile(r"\s+(?:# |\(HINT: )")
_PLACE = re.compile(
    r"(?:# (?P<source>.*?)\s+)?# (?P<file>[^\s#]+?\.py|<[^\s#]+>):(?P<line>\d+) in \S+"
)
_FRAME = re.compile(
    r'File "(?P<file>[^"]+)", line (?P<line>\d+), in \S+(?:\n +(?P<source>(?!File ").+))?'
)
TRACEBACK_LINE = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
_SCOPE = re.compile(r"""\b[LG]\[(['"])(.+?)\1\]""")
_TABLE = re.compile(r"""\._(?:modules|parameters|buffers)\[(['"])(.+?)\1\]""")
_ON_CLASS = re.compile(r"dict\(type\((.+?)\)(?:\.__mro__\[\d+\])?\.__dict__\)\['(\w+)'\]")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_NUMBER = re.compile(r"(?<![\w.])\d[\w.]*")
_ADDRESS = re.compile(r"\b(?:0x[0-9a-f]{6,}|\d{12,})\b")
# Torch shortens the paths of its own files to these.
_TORCH_FOLDERS = ("_dynamo/", "_subclasses/", "_functorch/", "fx/", "nn/", "optim/", "_ops.py")
_PATH = re.compile(r"""[A-Za-z_]\w*(?:\.\w+|\[(?:'[^']*'|"[^"]*"|[^\[\]]*)\])*""")


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    source: str | None


class Reason(NamedTuple):
    """Torch's text for why one cache entry did not match, in its parts."""

    entry: str | None  # the compile id of the cache entry
    guard: str
    place: Place | None

    @property
    def has_no_failure(self) -> bool:
        return not self.guard or self.guard.startswith("Unexpected recompilation")


def parse_reason(text: str) -> Reason:
    prefix = _ENTRY.match(text)
    body = text[prefix.end() :] if prefix else text
    first_line = body.strip().partition("\n")[0]
    # A `#` inside a quoted value does not start the comment.
    masked = _STRING.sub(lambda quoted: "_" * len(quoted[0]), first_line)
    comment = _COMMENT.search(masked)
    guard = first_line[: comment.start()] if comment else first_line
    rest = body.strip()[len(guard) :] if comment or "\n" in body.strip() else ""
    return Reason(prefix[1] if prefix else None, guard.strip(), find_place(rest[:20_000]))


def find_place(text: str) -> Place | None:
    """The user's line: the last frame of a user stack, else the guard's trailing comment."""
    frames = list(_FRAME.finditer(text))
    ours = [frame for frame in frames if "/torch/" not in frame["file"]]
    found = (ours or frames)[-1] if frames else _PLACE.search(text)
    if found is None or found["file"].startswith(_TORCH_FOLDERS):
        return None
    return Place(found["file"], int(found["line"]), (found["source"] or "").strip() or None)


def readable(source: str) -> str:
    """`L['self']._modules['fc']._parameters['weight']` as the user would write it."""
    source = _SCOPE.sub(r"\2", source)
    source = _ON_CLASS.sub(r"\1.\2", source)
    source = _TABLE.sub(lambda m: f"[{m[2]}]" if m[2].isdecimal() else f".{m[2]}", source)
    source = re.sub(r"__import_(\w+)", lambda m: m[1].replace("_dot_", "."), source)
    return re.sub(r"__builtins_dict___\d+\['(\w+)'\]", r"\1", source)


def full_source(source: str) -> str:
    """Torch's text for a failure leaves out the `L['...']` around a local's name."""
    root = re.match(r"(?![GL]\[)\w+", source)
    return f"L[{root[0]!r}]{source[root.end() :]}" if root else source


def first_variable(expression: str) -> str | None:
    # Quoted text is blanked out, at the same length, so that no word in it is taken for a name.
    masked = _STRING.sub(lambda quoted: "'" + "0" * (len(quoted[0]) - 2) + "'", expression)
    for match in _PATH.finditer(masked):
        is_call = expression[match.end() : match.end() + 1] == "("
        name = expression[match.start() : match.end()]
        if is_call:
            name = name.rpartition(".")[0]  # `x.size()` is about x; `len(x)` is not about len
        if name and not keyword.iskeyword(name) and name not in ("dict", "math", "torch"):
            return name
    return None


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("<address>", text)


def without_literals(text: str) -> str:
    """For `capture_values=False`: a key of any type can be the user's data, and so can a number."""
    kept, depth = [], 0
    for character in _STRING.sub("...", text):
        depth -= character == "]" and depth > 0
        if not depth:
            kept.append("[..." if character == "[" else character)
        depth += character == "["
    return _NUMBER.sub("...", "".join(kept))


def owner(source: str) -> str:
    """The variable that a guard's source belongs to, two levels deep: `self.layers`."""
    if source in ("L", "symbolic shapes"):
        return "global state" if source == "L" else source
    name = first_variable(readable(source)) or source
    return ".".join(re.sub(r"\[.*", "", name).replace(".__dict__", "").split(".")[:2])


def is_on_module(source: str) -> bool:
    return any(table in source for table in ("._modules", "._parameters", "._buffers"))
