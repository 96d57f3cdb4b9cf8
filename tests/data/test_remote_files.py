import shutil

import pytest
import s3fs

import reptile
from reptile import UserError
from reptile.config import DataConfig
from reptile.data.store_cache import open_or_build_store
from tests.support.bucket import start_mock_bucket, upload_directory
from tests.support.datasets import write_table
from tests.support.images import write_drawings


@pytest.fixture(scope="module")
def bucket():
    with start_mock_bucket() as url:
        yield url


@pytest.fixture
def directory(tmp_path):
    return write_drawings(tmp_path / tmp_path.name, character_count=3, drawing_count=3)


def test_build_writes_same_bytes_from_prefix_and_directory(bucket, directory, build_store):
    # As a string, "class0 b/" sorts before "class0/"; in a directory walk it follows.
    (directory / "class1").rename(directory / "class0 b")
    shutil.copy(directory / "class2" / "0.png", directory / "class2" / "copy [1] #2?.png")
    shutil.copy(directory / "class2" / "0.png", directory / "class2" / ".hidden.png")
    (directory / "notes").mkdir()
    (directory / "notes" / "readme.md").write_text("not an image")
    (directory / "Thumbs.db").write_text("ignored")
    expected = build_store(directory).path.read_bytes()
    prefix = upload_directory(directory, bucket)
    s3fs.S3FileSystem().pipe(f"{prefix}/class2/", b"")  # a console's directory marker
    assert build_store(f"{prefix}/").path.read_bytes() == expected


def test_build_reads_manifest_under_prefix(bucket, directory, build_store):
    paths = sorted(directory.rglob("*.png"))
    names = [f"{index}.png" for index in range(len(paths))]
    for path, name in zip(paths, names, strict=True):
        path.rename(directory / name)
    write_table(directory / "labels.csv", {"file": names, "label": list("aaabbbccc")})
    assert build_store(upload_directory(directory, bucket)).names.tolist() == ["a", "b", "c"]


def test_build_rejects_empty_prefix(bucket, build_store):
    with pytest.raises(UserError, match=r"no objects under s3://.*/absent/"):
        build_store(f"{bucket}/absent")


def test_build_names_invalid_object(bucket, directory, build_store):
    (directory / "class1" / "2.png").write_bytes(b"nonsense")
    with pytest.raises(UserError, match=r"s3://.*/class1/2\.png"):
        build_store(upload_directory(directory, bucket))


def test_open_or_build_store_rebuilds_after_object_changes(bucket, directory):
    prefix = upload_directory(directory, bucket)
    checksum = open_or_build_store(prefix, DataConfig()).checksum
    s3fs.S3FileSystem().cp(f"{prefix}/class0/0.png", f"{prefix}/class0/1.png")
    assert open_or_build_store(prefix, DataConfig()).checksum != checksum


def test_fit_folder_reads_prefix(bucket, directory):
    classifier = reptile.Classifier(adapt=False).fit_folder(upload_directory(directory, bucket))
    assert classifier.classes_.tolist() == ["class0", "class1", "class2"]
