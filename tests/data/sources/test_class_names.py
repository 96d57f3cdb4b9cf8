import shutil

import pytest

from reptile import Classifier, UserError
from reptile.data.sources.class_names import align_class_names, get_group_prefix, merge_class_names
from tests.data.sources.helpers import list_source, write_images


def write_classes(root, directories):
    return write_images(root, [f"{directory}/0.png" for directory in directories])


def get_labels(source):
    return sorted(example.label for example in source.examples)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["Fruit/Apple"], ["Fruit/Apple"]),
        (["prefix/Fruit/Apple", "prefix/Fruit/Pear"], ["Fruit/Apple", "Fruit/Pear"]),
        (["Juice/Orange"], ["Juice/Orange"]),
        (["train/Apple"], ["Fruit/Apple"]),
        (["Apple", "Rose"], ["Fruit/Apple", "Rose"]),
        (["Fruit/Red/Apple", "Veg/Leek"], ["Fruit/Apple", "Veg/Leek"]),
        (["Fruit/Apple", "Juice/Apple/Cloudy"], ["Fruit/Apple", "Juice/Apple/Cloudy"]),
    ],
)
def test_align_class_names_uses_known_names(tmp_path, directories, expected):
    source = list_source(write_classes(tmp_path, directories))
    assert get_labels(align_class_names(source, ["Fruit/Apple", "Veg/Leek"])) == expected


@pytest.mark.parametrize(
    ("known_name", "directory"), [("Juice/Apple", "Apple"), ("Veg/Leek", "new photos/Apple")]
)
def test_align_class_names_rejects_ambiguous_class(tmp_path, known_name, directory):
    source = list_source(write_classes(tmp_path, [directory]))
    with pytest.raises(UserError, match="Apple may be Fruit/Apple"):
        align_class_names(source, ["Fruit/Apple", known_name])


def test_get_group_prefix_omits_archive_directory(tmp_path):
    write_classes(tmp_path / "content", ["plants/Tomato/blight", "plants/Tomato/healthy"])
    archive = shutil.make_archive(tmp_path / "plants", "zip", tmp_path / "content")
    assert get_group_prefix(list_source(archive)) == ("Tomato",)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["Potato/healthy", "Potato/scab"], ["Potato/healthy", "Potato/scab"]),
        (["Potato/blight", "Potato/healthy"], ["Potato/blight", "Potato/healthy"]),
        (["Potato/healthy"], ["Potato/healthy"]),
        (["Pepper/healthy", "Potato/healthy"], ["Pepper/healthy", "Potato/healthy"]),
        (["Potato/healthy", "Tomato/healthy"], ["Potato/healthy", "Tomato/healthy"]),
        (["new/Potato/healthy", "new/Tomato/mold"], ["Potato/healthy", "Tomato/mold"]),
    ],
)
def test_merge_class_names_restores_prefix_beside_other_group(tmp_path, directories, expected):
    source = list_source(write_classes(tmp_path, directories))
    merged = merge_class_names(source, ["blight", "healthy"], ["Tomato"])
    assert get_labels(merged.source) == expected
    assert merged.renamed_classes == {"blight": "Tomato/blight", "healthy": "Tomato/healthy"}
    assert merged.common_prefix == ()


@pytest.mark.parametrize("prefix", ["", "Tomato/", "new/Tomato/", "train/"])
def test_merge_class_names_keeps_names_within_known_group(tmp_path, prefix):
    source = list_source(write_classes(tmp_path, [f"{prefix}healthy", f"{prefix}mold"]))
    merged = merge_class_names(source, ["blight", "healthy"], ["Tomato"])
    assert get_labels(merged.source) == ["healthy", "mold"]
    assert merged.renamed_classes == {}
    assert merged.common_prefix == ("Tomato",)


def test_merge_class_names_keeps_names_if_prefix_is_above_groups(tmp_path):
    source = list_source(write_classes(tmp_path, ["Potato/healthy", "Potato/scab"]))
    merged = merge_class_names(source, ["Pepper/spot", "Tomato/blight"], ["PlantVillage"])
    assert get_labels(merged.source) == ["Potato/healthy", "Potato/scab"]
    assert merged.renamed_classes == {}


def test_merge_class_names_restores_prefix_from_outermost_difference(tmp_path):
    source = list_source(write_classes(tmp_path, ["farm/Potato/leaf/healthy"]))
    merged = merge_class_names(source, ["healthy"], ["farm", "Tomato", "leaf"])
    assert get_labels(merged.source) == ["Potato/leaf/healthy"]
    assert merged.renamed_classes == {"healthy": "Tomato/leaf/healthy"}
    assert merged.common_prefix == ("farm",)


def test_merge_class_names_keeps_names_if_known_group_is_nested_deeper(tmp_path):
    source = list_source(write_classes(tmp_path, ["Fruit/Red/Apple"]))
    merged = merge_class_names(source, ["Fruit/Apple", "Veg/Leek"], ["dataset"])
    assert get_labels(merged.source) == ["Fruit/Apple"]
    assert merged.renamed_classes == {}


def test_saved_classifier_keeps_equal_names_of_two_groups_distinct(tmp_path):
    names = ["Potato/healthy", "Potato/scab", "Tomato/blight", "Tomato/healthy"]
    write_images(tmp_path, [f"{name[:6].lower()}/{name}/0.png" for name in names])
    Classifier(adapt=False).fit_folder(tmp_path / "tomato").save(tmp_path / "tomato.h5")
    classifier = Classifier.load(tmp_path / "tomato.h5").fit_folder(tmp_path / "potato", add=True)
    assert classifier.classes_.tolist() == names
