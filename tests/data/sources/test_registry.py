import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

import reptile
from reptile import Classifier, UserError
from reptile.config import DataConfig
from reptile.data.sources.registry import create_source_directory, open_source
from reptile.data.sources.synthetic import draw_scribble
from reptile.data.store_cache import open_or_build_store
from tests.data.sources.helpers import list_source
from tests.support.images import write_drawings

IMAGES = np.stack([draw_scribble(0, index // 3, index) for index in range(12)])
LABELS = np.arange(12) // 3


def list_open_files(path):
    """Return the files at or under `path` that this process has open or memory-mapped."""
    process = psutil.Process()
    entries = [*process.open_files(), *process.memory_maps()]
    return [entry.path for entry in entries if Path(entry.path).is_relative_to(path)]


@pytest.fixture
def files_changed_while_open(monkeypatch):
    """The files that are open when they are deleted or renamed, which Windows refuses."""
    violations = []

    def patch_function(module, name):
        function = getattr(module, name)

        def check_and_call(path, *arguments, **options):
            violations.extend(list_open_files(path))
            return function(path, *arguments, **options)

        monkeypatch.setattr(module, name, check_and_call)

    patch_function(shutil, "rmtree")
    patch_function(os, "replace")
    return violations


@pytest.fixture
def npz_path(tmp_path):
    np.savez(tmp_path / "set.npz", x=IMAGES, y=LABELS)
    return tmp_path / "set.npz"


def test_build_closes_npz_arrays_before_deletion(npz_path, files_changed_while_open, build_store):
    build_store(npz_path)
    assert files_changed_while_open == []


def test_fit_folder_closes_npz_arrays_before_deletion(npz_path, files_changed_while_open):
    Classifier(adapt=False).fit_folder(npz_path)
    assert files_changed_while_open == []


def test_store_of_arrays_is_closed_before_renaming(files_changed_while_open):
    open_or_build_store((IMAGES, LABELS), DataConfig())
    assert files_changed_while_open == []


def test_build_closes_tfds_archive_before_deletion(
    monkeypatch, files_changed_while_open, build_store
):
    def write_archive(name, path):
        root = write_drawings(path.with_name("drawings"))
        shutil.make_archive(path.with_suffix(""), "zip", root)
        members = sorted(image.relative_to(root) for image in root.rglob("*.png"))
        return [(member.as_posix(), member.parent.name, "", "") for member in members]

    monkeypatch.setattr("reptile.data.sources.tfds._write_archive", write_archive)
    assert len(build_store("tfds:drawings").names) == 4
    assert files_changed_while_open == []


def test_npz_row_does_not_keep_file_mapped(npz_path):
    with create_source_directory() as directory:
        row = open_source(npz_path, directory).examples[0].input.load(np.asarray)
    assert list_open_files(directory) == []
    np.testing.assert_array_equal(row, IMAGES[0])


def test_open_source_lists_alternatives_for_missing_path(tmp_path):
    with pytest.raises(UserError, match=r"absent does not exist.*tfds:NAME"):
        list_source(tmp_path / "absent")


def test_unwritable_cache_error_names_variable(drawing_directory, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REPTILE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(UserError, match="REPTILE_CACHE"):
        reptile.evaluate("handwriting", drawing_directory)


@pytest.fixture
def conflicting_directory(tmp_path):
    root = write_drawings(tmp_path / "set", character_count=3)
    shutil.copy(root / "class0" / "0.png", root / "class1" / "copy.png")
    return root


def test_build_skips_and_names_image_with_two_labels(conflicting_directory, build_store):
    store = build_store(conflicting_directory)
    assert len(store.inputs) == 8
    assert "class0/0.png = class1/copy.png" in store.messages[0]


def test_fit_folder_names_image_with_two_labels(conflicting_directory, capsys):
    Classifier(adapt=False).fit_folder(conflicting_directory)
    assert "copy.png" in capsys.readouterr().err
