import os
import shutil
import zipfile
from itertools import pairwise

import pytest

from reptile import UserError
from reptile.data.parallel_reader import LazyInput
from reptile.data.sources import archives
from reptile.data.sources.file_listing import list_files, read_input_bytes
from tests.data.sources.helpers import list_class_names, write_images


def list_relative_paths(root, **options):
    images = list_files(root, **options).images
    return ["/".join((*image.directories, image.name)) for image in images]


@pytest.fixture(params=["directory", "archive"])
def write_source(request, tmp_path):
    def write(paths):
        root = write_images(tmp_path / "set", paths)
        if request.param == "directory":
            return root
        shutil.make_archive(root, "zip", root)
        return root.with_suffix(".zip")

    return write


def test_directory_named_as_decimal_number_is_class(write_source):
    source = write_source([".22/0.png", ".45 ACP/0.png", "9mm/0.png"])
    assert list_class_names(source) == [".22", ".45 ACP", "9mm"]


def test_list_files_reports_hidden_images(write_source):
    source = write_source([".NET/old/0.png", "Java/.1st/0.png", "Java/.draft.png", "Java/0.png"])
    assert list_files(source).format_messages() == [
        "Skipped images under names that start with a dot: "
        f"{source}/.NET, {source}/Java/.draft.png."
    ]


def test_list_files_skips_system_entries_without_message(write_source):
    source = write_source(["a/0.png", "a/._0.png", "a/.ipynb_checkpoints/0.png", "__MACOSX/0.png"])
    assert list_relative_paths(source) == ["a/0.png"]
    assert list_files(source).format_messages() == []


def test_list_files_error_names_hidden_images_if_there_are_no_others(write_source):
    with pytest.raises(UserError, match=r"are hidden: .*\.NET"):
        list_files(write_source([".NET/0.png"]))


def test_list_files_skips_excluded_directory(tmp_path):
    root = write_images(tmp_path / "queries", ["0.png", "sorted/a/0.png"])
    (tmp_path / "alias").symlink_to(root)
    exclude = [tmp_path / "alias" / "sorted", tmp_path / "absent", root]
    assert list_relative_paths(root, exclude=exclude) == ["0.png"]
    assert list_files(root, exclude=exclude).format_messages() == []


def test_list_files_follows_links_without_cycle(tmp_path):
    root = write_images(tmp_path / "set", ["a/0.png"])
    (root / "b").symlink_to(root / "a")
    assert list_relative_paths(root) == ["a/0.png", "b/0.png"]


def test_list_files_rejects_link_to_ancestor(tmp_path):
    root = write_images(tmp_path / "set", ["a/0.png"])
    (root / "a" / "up").symlink_to(tmp_path)
    with pytest.raises(UserError, match="a/up links to"):
        list_files(root)


def test_list_files_rejects_directories_that_link_to_each_other(tmp_path):
    write_images(tmp_path, [f"{name}/0.png" for name in "abc"])
    for name, target in ("ab", "ac", "ba", "bc", "ca", "cb"):
        (tmp_path / name / f"to_{target}").symlink_to(tmp_path / target)
    with pytest.raises(UserError, match=r"to_a links to .*Remove the link"):
        list_files(tmp_path)


def test_list_files_rejects_exponentially_many_paths(tmp_path):
    names = [f"{level:02}" for level in range(30)]
    write_images(tmp_path, [f"{name}/0.png" for name in names])
    for name, next_name in pairwise(names):
        for link in ("left", "right"):
            (tmp_path / name / link).symlink_to(tmp_path / next_name)
    with pytest.raises(UserError, match="more than 1,000 paths"):
        list_files(tmp_path)


def test_list_files_rejects_deflate64_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a/1.png", b"?")
        archive.filelist[0].compress_type = 9
    with pytest.raises(UserError, match=r"Deflate64.*Unzip it"):
        list_files(tmp_path / "set.zip")


def test_list_files_rejects_oversized_archive(tmp_path, monkeypatch):
    shutil.make_archive(tmp_path / "set", "zip", write_images(tmp_path / "set", ["a/0.png"]))
    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", 100)
    with pytest.raises(UserError, match="limit"):
        list_files(tmp_path / "set.zip")


def test_read_input_bytes_names_missing_file(tmp_path):
    path = os.fspath(tmp_path / "gone.png")
    with pytest.raises(UserError, match=r"gone\.png: No such file"):
        read_input_bytes(LazyInput(path, path))
