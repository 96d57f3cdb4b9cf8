import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

import reptile
from reptile import EpisodeLoader, Store, UserError
from tests.support.commands import run_reptile
from tests.support.datasets import make_feature_dataset
from tests.support.images import write_drawings


@pytest.fixture
def store_copy(store, tmp_path):
    return shutil.copy(store.path, tmp_path)


def test_build_writes_same_bytes_twice(drawing_directory, store, build_store):
    assert build_store(drawing_directory).path.read_bytes() == store.path.read_bytes()


def test_build_keeps_old_store_after_failure(tmp_path, build_store):
    root = write_drawings(tmp_path / "set", character_count=30, drawing_count=10)
    expected = build_store(root).path.read_bytes()
    (root / "class7" / "5.png").write_bytes(b"\x89PNG nonsense")
    with pytest.raises(UserError, match=r"class7/5\.png"):
        build_store(root)
    assert (tmp_path / "out.h5").read_bytes() == expected
    assert sorted(os.listdir(tmp_path)) == ["out.h5", "set"]


def test_build_requires_force_to_replace_store(drawing_directory, store_copy):
    with pytest.raises(UserError, match="--force"):
        reptile.build(drawing_directory, store_copy)


def test_build_never_replaces_its_source(tmp_path):
    archive = shutil.make_archive(tmp_path / "mine", "zip", write_drawings(tmp_path / "set"))
    with pytest.raises(UserError, match="is an input"):
        reptile.build(archive, archive, force=True)
    assert zipfile.is_zipfile(archive)


def test_contact_sheet_never_replaces_its_store(store, store_copy):
    run_reptile("inspect", store_copy, "--sheet", store_copy, "--force", expected_status=2)
    assert Store.open(store_copy).checksum == store.checksum


def test_saved_episodes_never_replace_store(store, store_copy):
    episodes = EpisodeLoader.from_store(store_copy, ways=2, shots=1, queries=1).take(2)
    with pytest.raises(UserError, match="is a store, not"):
        episodes.save(store_copy)
    assert Store.open(store_copy).checksum == store.checksum


def test_build_rejects_output_that_another_build_is_writing(tmp_path):
    has_started = Event()
    may_finish = Event()

    class BlockingColumn:
        def __array__(self, dtype=None, copy=None):
            has_started.set()
            may_finish.wait(60)
            return np.arange(32) // 4

    table = {"task": BlockingColumn(), "x": np.arange(32), "y": np.arange(32) % 5}
    output_path = tmp_path / "out.h5"
    with ThreadPoolExecutor(1) as executor:
        first_build = executor.submit(reptile.build, table, output_path, task="task", target="y")
        has_started.wait(60)
        try:
            with pytest.raises(UserError, match="Another process is writing"):
                reptile.build(make_feature_dataset(), output_path)
        finally:
            may_finish.set()
    assert Store.open(output_path).checksum == first_build.result().checksum


def test_build_reports_failed_upload(bucket, monkeypatch):
    import s3fs

    async def deny_upload(*args, **kwargs):
        raise PermissionError("Access Denied")

    monkeypatch.setattr(s3fs.S3FileSystem, "_put_file", deny_upload)
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(UserError, match=r"out\.h5: Access Denied"):
        reptile.build(make_feature_dataset(), f"{bucket}/out.h5")


def test_build_prints_nothing_when_quiet(tmp_path, build_store, capsys):
    root = write_drawings(tmp_path / "set")
    (root / "notes.txt").write_text("not an image")
    assert build_store(root, quiet=True).messages
    assert capsys.readouterr().err == ""
