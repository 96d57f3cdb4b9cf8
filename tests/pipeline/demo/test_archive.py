import zipfile

import pytest

from pipeline.demo.archive import ArchiveEntry, create_example_archive
from reptile.data.sources.file_listing import read_input_bytes
from reptile.data.sources.registry import open_source


def write_archive(directory, labels):
    """Write examples.zip with two files per label, all named alike, that contain their label."""
    entries = []
    for index, label in enumerate(labels * 2):
        content_path = directory / str(index)
        content_path.write_bytes(label.encode())
        entries.append(ArchiveEntry(label, "image.png", content_path))
    path = directory / "examples.zip"
    path.write_bytes(create_example_archive(entries))
    return path


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "猫 é"],
        ["<", "?", ">", "_"],
        ["../up", "a/b", "a\\b", ".22", "end."],
        ["a", "A"],
        ["train", "test"],
        ["Thumbs.db", "cat"],
        ["none of these", "cat"],
        ['"', "a,b", "a;b", "a|b", "'", "=1+1", "#"],
        ["?", "NA", "null", "007", "7", "0.5"],
        ["?", "image.png"],
        ["x" * 300, "x" * 301],
    ],
    ids=lambda labels: labels[-1][:10],
)
def test_archive_labels_round_trip(tmp_path, labels):
    examples = open_source(write_archive(tmp_path, labels), tmp_path).examples
    assert sorted(example.label for example in examples) == sorted(labels * 2)
    assert all(read_input_bytes(example.input) == example.label.encode() for example in examples)


@pytest.mark.parametrize(
    ("labels", "expected_names"),
    [
        (["a"], ["a/image.png", "a/image (2).png"]),
        (["../up"], ["image.png", "image (2).png", "labels.csv"]),
    ],
)
def test_archive_uses_manifest_only_for_unportable_label(tmp_path, labels, expected_names):
    with zipfile.ZipFile(write_archive(tmp_path, labels)) as archive:
        assert archive.namelist() == [f"examples/{name}" for name in expected_names]
