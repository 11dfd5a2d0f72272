"""The files inside a file, however it is packed. They are streamed, and nothing is written."""

import bz2
import gzip
import io
import lzma
import os
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_UNPACKED = 16 << 30
MAX_PACKING_RATIO = 500  # real traces pack 7 to 25 times with gzip
_ALWAYS_ALLOWED = 32 << 20
_MAX_LAYERS, _MAX_MEMBERS, _MAX_INNER_ZIP = 6, 100_000, 1 << 30
_PACKINGS: dict[bytes, tuple[str, Callable[[Any], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"BZh": ("bz2", bz2.open),
    b"\xfd7zXZ": ("xz", lzma.open),
    b"\x28\xb5\x2f\xfd": ("zstd", zstd.open),
}
PACKED_ENDING = r"\.(?:gz|gzip|bz2|xz|lzma|zst|zstd)"  # of a file's name, as a pattern
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_DAMAGE += (tarfile.TarError, zipfile.BadZipFile)  # type: ignore[assignment]


class BadInput(Exception):
    """The file cannot be used. The message says why, and does not name the file."""


class TooLarge(BadInput):
    """Nothing more of the outermost file is read."""


def _over_the_size_limit() -> TooLarge:
    return TooLarge(f"it unpacks to more than {MAX_UNPACKED >> 30} GiB")


class Member(NamedTuple):
    """One unpacked file. It can be read only until the next is asked for."""

    name: str  # after those of the archives around it
    stream: io.BufferedReader
    warnings: list[str]


class _SizeGuard:
    """Counts what one file has given at each depth of packing."""

    def __init__(self, file: io.BufferedReader, progress: Callable[[int], object]) -> None:
        self._file, self._progress = file, progress
        self._size = os.fstat(file.fileno()).st_size
        self._totals, self._used, self.members = [0] * (_MAX_LAYERS + 1), 0, 0

    def add(self, depth: int, size: int) -> None:
        self._totals[depth] = total = self._totals[depth] + size
        used = max(self._used, self._file.tell() if self._file.seekable() else total)
        self._progress(used - self._used)
        self._used = used
        if total > MAX_UNPACKED:
            raise _over_the_size_limit()
        if total > max(_ALWAYS_ALLOWED, MAX_PACKING_RATIO * (self._size or used)):
            raise TooLarge(f"it unpacks to more than {MAX_PACKING_RATIO} times its size")


class _Layer(io.RawIOBase):
    """A stream that ends, with a warning, where its packing is damaged."""

    def __init__(
        self, inner: Any, kind: str, depth: int, guard: _SizeGuard, warnings: list[str]
    ) -> None:
        self._inner, self._kind, self._depth = inner, kind, depth
        self._guard, self._warnings = guard, warnings
        self._has_given = self._is_damaged = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer, since a format is told from its first 262 bytes."""
        size = 0
        try:
            while not self._is_damaged and size < len(buffer):
                piece = self._inner.read1(len(buffer) - size)
                if not piece:
                    break
                buffer[size : size + len(piece)] = piece
                size += len(piece)
        except _DAMAGE as error:
            if not self._kind:
                raise BadInput(f"it cannot be read ({error})") from None
            if not (self._has_given or size):
                raise BadInput(f"its {self._kind} data is damaged") from None
            self._warnings.append(
                f"its {self._kind} data ends early or is damaged; the rest was read"
            )
            self._is_damaged = True
        self._has_given = True
        self._guard.add(self._depth, size)
        return size


def unpack(path: Path, progress: Callable[[int], object] = lambda _: None) -> Iterator[Member]:
    """`progress` is given the number of bytes of the file that each read used."""
    try:
        with path.open("rb") as file:
            yield from _members(str(path), file, "", 0, _SizeGuard(file, progress), [])
    except OSError as error:
        raise BadInput(f"it cannot be read ({error.strerror or error})") from None


def _members(
    name: str, raw: Any, kind: str, depth: int, guard: _SizeGuard, warnings: list[str]
) -> Iterator[Member]:
    guard.members += 1
    if depth > _MAX_LAYERS:
        raise TooLarge(f"it is packed more than {_MAX_LAYERS} layers deep")
    if guard.members > _MAX_MEMBERS:
        raise TooLarge(f"it holds more than {_MAX_MEMBERS:,} files")
    stream: Any = io.BufferedReader(_Layer(raw, kind, depth, guard, warnings), 1 << 16)
    head = stream.peek()
    for magic, (packing, opened) in _PACKINGS.items():
        if head.startswith(magic):
            yield from _members(name, opened(stream), packing, depth + 1, guard, warnings)
            return
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        kind, files = "zip", _in_zip(raw if not depth and raw.seekable() else _in_memory(stream))
    elif head[257:262] == b"ustar":
        kind, files = "tar", _in_tar(stream)
    else:
        yield Member(name, stream, warnings)
        return
    try:
        for inner_name, size, inner in files:
            if size > MAX_UNPACKED:
                raise _over_the_size_limit()
            if not PurePosixPath(inner_name).name.startswith("."):  # such as macOS adds
                yield from _members(f"{name}/{inner_name}", inner, kind, depth + 1, guard, [])
    except _DAMAGE as error:
        raise BadInput(f"its {kind} data ends early or is damaged ({error})") from None
    except (NotImplementedError, RuntimeError) as error:  # A password gives RuntimeError.
        raise BadInput(f"its {kind} data cannot be read ({error})") from None
    if warnings:
        raise BadInput(warnings[0])


def _in_memory(stream: io.BufferedReader) -> io.BytesIO:
    """A zip's index is at its end."""
    content = stream.read(_MAX_INNER_ZIP + 1)
    if len(content) > _MAX_INNER_ZIP:
        raise TooLarge(f"it holds a zip of more than {_MAX_INNER_ZIP >> 30} GiB; unpack that first")
    return io.BytesIO(content)


def _in_zip(file: Any) -> Iterator[tuple[str, int, Any]]:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                yield entry.filename, entry.file_size, archive.open(entry)


def _in_tar(stream: io.BufferedReader) -> Iterator[tuple[str, int, Any]]:
    """Left to itself, tarfile takes a damaged or missing header for the end of the archive."""
    blocks: set[str] = set()  # what has stood where a header should, other than one

    class Header(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                blocks.add(type(error).__name__)
                raise
            blocks.discard("EOFHeaderError")
            return header

    options: dict[str, Any] = {"bufsize": 1 << 20, "tarinfo": Header, "ignore_zeros": True}
    with tarfile.open(fileobj=stream, mode="r|", **options) as archive:
        for entry in archive:
            if entry.isfile():  # links are never followed
                yield entry.name, entry.size, archive.extractfile(entry)
    if "InvalidHeaderError" in blocks:
        raise tarfile.ReadError("a file in it has a bad header, and was left out")
    if "EOFHeaderError" not in blocks:
        raise tarfile.ReadError("its end is missing, and so may be some of its files")
