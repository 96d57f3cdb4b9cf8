import shutil

import pytest

from reptile import UserError
from reptile.data.sources.image_directory import infer_class_names
from tests.data.sources.helpers import list_class_names, list_source, write_images
from tests.support.images import write_drawings


def write_classes(root, directories):
    return write_images(root, [f"{directory}/0.png" for directory in directories])


def test_class_paths_are_unified_across_splits_at_uneven_depths(tmp_path):
    directories = ["train/fruit/apple/a", "train/fruit/b", "train/c", "test/fruit/a", "test/c"]
    write_classes(tmp_path, directories)
    assert list_class_names(tmp_path) == ["c", "fruit/apple/a", "fruit/b"]


def test_directory_beside_splits_is_skipped_with_message(tmp_path):
    source = list_source(write_classes(tmp_path, ["train/a", "test/b", "icons/c"]))
    assert [example.label for example in source.examples] == ["b", "a"]
    assert "Skipped entries outside the labeled splits: icons." in source.messages


def test_directory_beside_only_train_split_is_rejected(tmp_path):
    write_classes(tmp_path, ["train/a", "train/b", "holdout/a", "holdout/b"])
    with pytest.raises(UserError, match="training split beside holdout"):
        list_source(tmp_path)


def test_paired_directory_names_are_splits(tmp_path):
    examples = list_source(
        write_classes(tmp_path, ["data/seg_train/a", "data/seg_test/b"])
    ).examples
    assert [(example.label, example.split) for example in examples] == [
        ("b", "test"),
        ("a", "train"),
    ]


@pytest.mark.parametrize("prefix", ["", "seg_"])
def test_nested_splits_are_rejected_beside_other_images(tmp_path, prefix):
    write_classes(tmp_path, [f"data/{prefix}train/a", f"data/{prefix}test/a", "samples/a"])
    with pytest.raises(UserError, match="data contains splits"):
        list_source(tmp_path)


@pytest.mark.parametrize(
    "directories",
    [
        ["train", "test"],
        ["Train", "valid", "unlabeled"],
        ["train_images", "test_images"],
        ["train/images", "test/images"],
        ["images/train", "images/val"],
        ["trainset", "testset"],
        ["train", "public_test"],
    ],
    ids=" ".join,
)
def test_split_directories_without_labels_are_rejected_as_classes(tmp_path, directories):
    with pytest.raises(UserError, match="are names of splits, not of classes"):
        list_source(write_classes(tmp_path, directories))


def test_single_split_name_is_class_with_message(tmp_path):
    source = list_source(write_classes(tmp_path, ["car", "plane", "train"]))
    assert [example.label for example in source.examples] == ["car", "plane", "train"]
    assert source.messages == ("Interpreted train as a class or group, not a split.",)


def test_class_names_are_normalized_unicode(tmp_path):
    write_classes(tmp_path, ["猫 と 犬", "cafe\u0301", "<b>$x"])
    assert list_class_names(tmp_path) == ["<b>$x", "café", "猫 と 犬"]


@pytest.mark.parametrize(
    ("path", "message"), [("loose.png", "in no class directory"), ("class0/old/1.png", "ambiguous")]
)
def test_error_names_image_without_clear_class(tmp_path, path, message):
    write_images(write_drawings(tmp_path), [path])
    with pytest.raises(UserError, match=f"{path}.*{message}"):
        list_source(tmp_path)


def test_directory_of_archives_has_one_split_for_each(tmp_path):
    for split, label in (("train", "a"), ("test", "b")):
        shutil.make_archive(tmp_path / "set" / split, "zip", write_classes(tmp_path / split, label))
    examples = list_source(tmp_path / "set").examples
    assert {example.label: example.split for example in examples} == {"a": "train", "b": "test"}


def test_infer_class_names_omits_common_prefix():
    paths = ["upload/set/fruit/apple/1.png", "upload/set/leek/1.png"]
    assert infer_class_names(paths) == {paths[0]: "fruit/apple", paths[1]: "leek"}
