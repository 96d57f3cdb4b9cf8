import os
import shutil
from pathlib import Path

import psutil
import pytest

from reptile import UserError
from reptile.config import DataConfig
from reptile.data.input_spec import InputSpec
from reptile.data.sources import registry
from reptile.data.sources.synthetic import draw_scribble
from reptile.data.store_cache import open_or_build_store
from tests.support.datasets import make_feature_dataset
from tests.support.images import write_drawings


@pytest.fixture
def source(tmp_path):
    return write_drawings(tmp_path / "set")


def get_cached_inode(source):
    return open_or_build_store(source, DataConfig()).path.stat().st_ino


def test_open_or_build_store_reuses_store_of_unchanged_source(source):
    inode = get_cached_inode(source)
    assert get_cached_inode(source) == inode


def test_open_or_build_store_rebuilds_changed_source(source):
    checksum = open_or_build_store(source, DataConfig()).checksum
    draw_scribble(9, 9, 9).save(source / "class0" / "0.png")
    assert open_or_build_store(source, DataConfig()).checksum != checksum


@pytest.mark.parametrize("module", ["data/splits.py", "system/rng.py", "backend/dinov2.py"])
def test_open_or_build_store_rebuilds_after_code_change(source, tmp_path, monkeypatch, module):
    ignored = shutil.ignore_patterns("*.h5", "__pycache__")
    package = shutil.copytree(registry._PACKAGE_DIRECTORY, tmp_path / "code", ignore=ignored)
    monkeypatch.setattr(registry, "_PACKAGE_DIRECTORY", package)
    inode = get_cached_inode(source)
    (package / module).write_text("# changed")
    assert get_cached_inode(source) != inode


def test_open_or_build_store_builds_source_with_required_spec(source):
    required_spec = InputSpec(kind="photo", shape=(12, 12, 3))
    store = open_or_build_store(source, DataConfig(size=20), required_spec)
    assert store.preprocessing == required_spec


def test_open_or_build_store_names_flags_for_mismatched_store(store):
    required_spec = InputSpec(kind="ink", shape=(28, 28, 1), crop=False)
    with pytest.raises(UserError, match="--kind ink --size 28 --no-crop"):
        open_or_build_store(store, DataConfig(), required_spec)


def test_open_or_build_store_never_moves_mapped_file(monkeypatch):
    if not psutil.LINUX:
        pytest.skip("lists memory maps as Linux does")
    replace_path = Path.replace

    def replace_like_windows(path, target):
        mapped_paths = {mapping.path for mapping in psutil.Process().memory_maps()}
        if {os.path.realpath(path), os.path.realpath(target)} & mapped_paths:
            raise PermissionError("the file is mapped")
        return replace_path(path, target)

    monkeypatch.setattr(Path, "replace", replace_like_windows)
    dataset = make_feature_dataset(class_count=5, seed=7)
    first_store = open_or_build_store(dataset, DataConfig())
    assert open_or_build_store(dataset, DataConfig()).path == first_store.path
