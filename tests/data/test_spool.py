import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import reptile
from reptile import UserError
from reptile.config import DataConfig
from reptile.data import spool
from reptile.data.encoder.weights import TOKEN_SPEC
from reptile.data.example_reader import ExampleReader
from reptile.data.preprocessors import images
from reptile.data.store_builder import write_store
from reptile.system import hdf5
from tests.support.images import write_drawings

EXAMPLE_COUNT = 24
COMPLETED_COUNT = 15
KILLED_BUILD_SCRIPT = f"""
import os, signal, sys, reptile
from reptile.data.spool import Spool
append_example = Spool.append_example
def append_or_die(self, index, example):
    if index == {COMPLETED_COUNT}:
        os.kill(os.getpid(), signal.SIGKILL)
    append_example(self, index, example)
Spool.append_example = append_or_die
reptile.build(sys.argv[1], sys.argv[2], workers=1)
"""


class CountingReader(ExampleReader):
    def __init__(self, interrupt_after=None):
        super().__init__(process_count=1)
        self.interrupt_after = interrupt_after
        self.read_count = 0

    def read_examples_or_errors(self, *arguments):
        for result in super().read_examples_or_errors(*arguments):
            if self.read_count == self.interrupt_after:
                raise KeyboardInterrupt
            self.read_count += 1
            yield result


@pytest.fixture
def source(tmp_path):
    return write_drawings(tmp_path / "set", character_count=4, drawing_count=6)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "output" / "store.h5"


def interrupt_build(source, output_path):
    with pytest.raises(KeyboardInterrupt):
        write_store(source, output_path, DataConfig(), reader=CountingReader(COMPLETED_COUNT))


def resume_build(source, output_path, **settings):
    """Assert that the result equals an uninterrupted build, and return the examples read."""
    reader = CountingReader()
    write_store(source, output_path, DataConfig(**settings), reader=reader)
    expected = reptile.build(source, output_path.parent.with_name("expected.h5"), **settings)
    assert output_path.read_bytes() == expected.path.read_bytes()
    assert [name for name in os.listdir(output_path.parent) if "lock" not in name] == ["store.h5"]
    return reader.read_count


@pytest.mark.skipif(sys.platform == "win32", reason="requires SIGKILL")
def test_build_resumes_after_sigkill(source, output_path):
    process = subprocess.run([sys.executable, "-c", KILLED_BUILD_SCRIPT, source, output_path])
    assert process.returncode == -signal.SIGKILL
    assert resume_build(source, output_path) == EXAMPLE_COUNT - COMPLETED_COUNT


def test_build_resumes_archive(source, output_path):
    archive = shutil.make_archive(source, "zip", source)
    interrupt_build(archive, output_path)
    assert resume_build(archive, output_path) == EXAMPLE_COUNT - COMPLETED_COUNT


@pytest.mark.parametrize("replacement", [b"", b"wrong bytes"], ids=["truncated", "corrupt"])
def test_build_rereads_invalid_record(source, output_path, replacement):
    interrupt_build(source, output_path)
    partition = next(output_path.parent.glob(".reptile-*/*.inputs"))
    partition.write_bytes(partition.read_bytes()[:-11] + replacement)
    assert resume_build(source, output_path) == EXAMPLE_COUNT - COMPLETED_COUNT + 1


def test_build_rereads_modified_file(source, output_path):
    interrupt_build(source, output_path)
    shutil.copy(source / "class3" / "5.png", source / "class0" / "0.png")
    assert resume_build(source, output_path) == EXAMPLE_COUNT - COMPLETED_COUNT + 1


def test_build_restarts_with_other_settings(source, output_path):
    interrupt_build(source, output_path)
    assert resume_build(source, output_path, crop=False) == EXAMPLE_COUNT


def test_build_resumes_after_invalid_image_is_removed(source, output_path, monkeypatch):
    monkeypatch.setattr(spool, "_MIN_SECONDS_TO_KEEP", 0)
    monkeypatch.setattr("reptile.data.preprocessors.detection._SAMPLE_SIZE", 1)
    invalid_path = source / "class3" / "9.png"
    invalid_path.write_bytes(b"nonsense")
    with pytest.raises(UserError, match=r"9\.png"):
        reptile.build(source, output_path)
    invalid_path.unlink()
    assert resume_build(source, output_path) == 0


def test_open_build_directory_isolates_concurrent_builds(output_path):
    with (
        spool.open_build_directory(output_path) as first,
        spool.open_build_directory(output_path) as second,
    ):
        assert first != second
    assert os.listdir(output_path.parent) == []


@pytest.mark.parametrize(
    ("encoder", "size"), [(False, 32), (True, 32), (True, 128)], ids=["pixels", "tokens", "both"]
)
def test_build_peak_disk_use_is_bounded(output_path, monkeypatch, encoder, size):
    monkeypatch.setattr(images, "prepare_frozen_blocks", lambda: None)
    monkeypatch.setattr(images, "encode_photo", lambda _: np.ones(TOKEN_SPEC.shape, np.float16))
    monkeypatch.setattr(hdf5, "_BLOCK_BYTES", 1 << 12)
    # Two interleaved classes with duplicates are the worst case: source order says least.
    photos = np.random.default_rng(0).integers(256, size=(160, 8, 8, 3), dtype=np.uint8)
    photos[-20:] = photos[:20]
    disk_bytes = []
    read_rows = spool._SpooledArray.__getitem__

    def measure_and_read_rows(array, rows):
        files = filter(Path.is_file, output_path.parent.rglob("*"))
        disk_bytes.append(sum(path.stat().st_size for path in files))
        return read_rows(array, rows)

    monkeypatch.setattr(spool._SpooledArray, "__getitem__", measure_and_read_rows)
    options = {"kind": "photo", "size": size, "encoder": encoder, "workers": 1}
    reptile.build((photos, np.arange(160) % 2), output_path, **options)
    assert 1 < max(disk_bytes) / output_path.stat().st_size <= spool.PEAK_DISK_RATIO
