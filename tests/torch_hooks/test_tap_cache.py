"""A file in the cache that is not this torch's tap is rebuilt, and never loaded."""

import os
import platform
import sys
from pathlib import Path

import pytest

from support.jobs import ROOT
from support.receiver import wait_for
from torch_otel._torch import tap_build
from torch_otel._torch.tap_build import TapBuild, TapUnavailable


@pytest.fixture
def good():
    """The tap that the whole test run uses."""
    return TapBuild().library


@pytest.fixture
def library(good, tmp_path, monkeypatch):
    """The tap's place in an empty cache, with a compiler that copies the good one and counts."""
    compiler = tmp_path / "cxx"
    compiler.write_text(
        f'#!/bin/sh\necho >> "{tmp_path}/builds"\nfor last; do :; done\ncp "{good}" "$last"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCH_OTEL_CACHE_DIR", str(tmp_path / "cache"))
    return TapBuild().library


def flip_a_bit(data):
    return data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]


DAMAGE = {
    "truncated": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "empty": lambda path, data: path.touch(),
    "zeroed": lambda path, data: path.write_bytes(bytes(len(data))),
    "flipped": lambda path, data: path.write_bytes(flip_a_bit(data)),
    "foreign": lambda path, data: path.write_bytes(Path("/bin/sh").read_bytes()),
    "folder": lambda path, data: (path / "inner").mkdir(parents=True),
    "pipe": lambda path, data: os.mkfifo(path),
    "unreadable": lambda path, data: path.touch(0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_tap_is_refused_and_then_rebuilt(library, good, tmp_path, damage):
    DAMAGE[damage](library, good.read_bytes())
    with pytest.raises(TapUnavailable):
        TapBuild().load()
    build = TapBuild()
    build.start()
    wait_for(lambda: build._process.poll() is not None)  # not loaded: this process has a tap
    assert library.read_bytes().startswith(good.read_bytes())
    again = TapBuild()
    again.start()
    assert again._process is None and (tmp_path / "builds").read_text() == "\n"


def test_a_sound_tap_of_another_build_is_refused(library, good, monkeypatch):
    monkeypatch.setenv("TORCH_OTEL_CXXFLAGS", "-DANOTHER_BUILD")
    build = TapBuild()
    build.library.write_bytes(good.read_bytes())
    with pytest.raises(TapUnavailable):
        build.load()


def test_ranks_that_find_a_damaged_tap_rebuild_it_once(library, good, jobs):
    DAMAGE["truncated"](library, good.read_bytes())
    program = ROOT / "tests/programs/exporters/loads_the_tap.py"
    ranks = [jobs.launch(sys.executable, program) for _ in range(2)]
    assert [jobs.finish(rank).stdout for rank in ranks] == ["True\n"] * 2
    assert (jobs.folder / "builds").read_text() == "\n"


def test_a_damaged_tap_in_a_read_only_cache_is_named(library, good, monkeypatch):
    DAMAGE["truncated"](library, good.read_bytes())
    access = os.access  # permissions would not stop root
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and access(path, mode))
    with pytest.raises(TapUnavailable, match=r"damaged.*read-only"):
        TapBuild().start()


def test_a_host_that_builds_too_leaves_the_first_hosts_library_in_place(library, good, tmp_path):
    """The first host finishes while the second compiles, as when their locks are per node."""
    partial = tmp_path / "cache" / "second.tmp"
    partial.write_bytes(b"from the second host")
    library.write_bytes(b"mapped" + tap_build._seal(library, b"mapped"))
    mapped = library.stat().st_ino
    tap_build._publish(partial, library)
    assert library.stat().st_ino == mapped and library.read_bytes().startswith(b"mapped")


def test_another_compiler_or_c_library_has_a_tap_of_its_own(library, tmp_path, monkeypatch):
    with (tmp_path / "cxx").open("a") as compiler:
        compiler.write("# a newer version\n")
    newer = TapBuild().library
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.17"))
    assert len({library, newer, TapBuild().library}) == 3
