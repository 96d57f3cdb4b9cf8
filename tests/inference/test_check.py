import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import reptile
from reptile import Classifier, UserError
from tests.inference.drawings import (
    make_drawings,
    make_similar_drawings,
    make_video_frames,
    write_ambiguous_manifest,
    write_class_directories,
)
from tests.support.images import write_drawings


@pytest.fixture(scope="module")
def support_set():
    return make_similar_drawings(range(16), range(5))


@pytest.fixture(scope="module")
def held_out_set():
    return make_similar_drawings(range(16), range(5, 25))


@pytest.fixture(scope="module")
def held_out_result(support_set, held_out_set):
    return reptile.check(support_set, on=held_out_set, adapt=False)


@pytest.fixture(scope="module")
def faulty_result(tmp_path_factory):
    """The result for a directory with one data issue of each kind."""
    root = tmp_path_factory.mktemp("faulty")
    write_drawings(root, alphabet_count=5, character_count=1, drawing_count=6)
    first, second, third = (root / f"alphabet{index}" / "class0" for index in range(3))
    Image.new("L", (64, 64), 255).save(first / "blank.png")
    shutil.move(first / "0.png", second / "moved.png")
    shutil.copy(third / "1.png", third / "copy.png")
    shutil.copy(third / "2.png", first / "both.png")
    return reptile.check(root, adapt=False)


def test_check_equals_classifier_score_on_test_set(support_set, held_out_set, held_out_result):
    expected = Classifier(adapt=False).fit(*support_set).score(*held_out_set)
    assert held_out_result.accuracy == expected
    assert held_out_result.scored == 320


def test_check_interval_contains_test_accuracy(support_set, held_out_result):
    result = reptile.check(support_set, adapt=False)
    low, high = result.interval
    assert low < held_out_result.accuracy < high
    assert result.scored == 80
    assert len(result.classes) == 16


def test_check_sorts_confusions_by_error_rate(held_out_result):
    error_rates = [pair.mistakes / pair.out_of for pair in held_out_result.confusions]
    assert len(error_rates) > 1
    assert error_rates == sorted(error_rates, reverse=True)


def test_check_counts_near_duplicates_once():
    images, labels = make_similar_drawings(range(16), range(3))
    expected = reptile.check((images, labels), adapt=False)
    result = reptile.check((make_video_frames(images, 0.4), labels * 3), adapt=False)
    assert expected.accuracy < 0.95
    assert result.scored == expected.scored
    assert result.accuracy == pytest.approx(expected.accuracy, abs=0.07)
    assert sum(issue.reason in ("duplicate", "near-copy") for issue in result.suspects) == 96


def test_check_lists_issues_by_severity(faulty_result):
    assert [(Path(issue.path).name, issue.reason) for issue in faulty_result.suspects] == [
        ("blank.png", "blank"),
        ("2.png", "two labels"),
        ("both.png", "two labels"),
        ("moved.png", "mislabelled"),
        ("copy.png", "duplicate"),
    ]


def test_check_suggests_label_for_mislabeled_example(faulty_result):
    assert faulty_result.suspects[3].suggestion == "alphabet0/class0"


def test_to_dict_has_released_keys(faulty_result):
    summary = json.loads(json.dumps(faulty_result.to_dict()))
    assert " ".join(summary) == (
        "accuracy ci95 interval scored protocol adapted classes confusions suspects"
    )
    assert " ".join(summary["classes"][0]) == "label examples scored accuracy"
    assert " ".join(summary["suspects"][0]) == "path label reason suggestion like"


def test_check_rejects_test_set_equal_to_examples():
    examples = make_drawings(range(3), [0])
    with pytest.raises(UserError, match="no new image"):
        reptile.check(examples, on=examples)


def test_check_requires_test_set_with_one_shot():
    with pytest.raises(UserError, match="--on"):
        reptile.check(make_drawings(range(3), [0]))


@pytest.mark.parametrize(
    ("other_class", "test_class"), [("Juice/Apple", "Apple"), ("Veg/Leek", "new photos/Apple")]
)
def test_check_rejects_ambiguous_test_class_name(tmp_path, other_class, test_class):
    examples = write_class_directories(tmp_path / "first", ["Fruit/Apple", other_class], 0)
    test_directory = write_class_directories(tmp_path / "more", [test_class], 1)
    with pytest.raises(UserError, match="Apple may be Fruit/Apple"):
        reptile.check(examples, on=test_directory)


def test_check_uses_named_manifest_columns(tmp_path):
    manifest_path = write_ambiguous_manifest(tmp_path)
    result = reptile.check(manifest_path, adapt=False, path_column="front", label_column="shape")
    assert [metrics.label for metrics in result.classes] == ["shape0", "shape1"]
    assert result.accuracy == 1


@pytest.mark.parametrize("manifest_is_test_set", [False, True])
def test_check_applies_named_columns_only_to_manifest(tmp_path, manifest_is_test_set):
    (tmp_path / "flat").mkdir()
    manifest_path = write_ambiguous_manifest(tmp_path / "flat")
    directory = write_class_directories(tmp_path / "nested", ["shape0", "shape1"], 9)
    examples, on = (
        (directory, manifest_path) if manifest_is_test_set else (manifest_path, directory)
    )
    result = reptile.check(examples, on=on, adapt=False, path_column="front", label_column="shape")
    assert [metrics.label for metrics in result.classes] == ["shape0", "shape1"]
