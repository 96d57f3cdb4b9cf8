import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from enum import Enum

import numpy as np
import pytest

import reptile
from reptile import Classifier, EpisodeLoader, Model, UserError
from reptile.data.sources.synthetic import draw_scribble
from reptile.system.overwrite_guard import reserve_output_path
from tests.inference.drawings import (
    make_drawings,
    make_similar_drawings,
    write_ambiguous_manifest,
    write_class_directories,
)
from tests.support.images import encode_image, write_drawings

QUERIES, _ = make_drawings(range(12), [9])


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["prototype", "paper-5way", "tutorial"])
def test_predict_proba_is_independent_of_other_queries(models, model_name):
    classifier = Classifier(models[model_name]).fit(*make_drawings(range(4), [0, 1]))
    queries, _ = make_drawings(range(4), [2, 3])
    probabilities = classifier.predict_proba(queries)
    assert probabilities.std(axis=0).min() > 1e-4
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    single_probabilities = classifier.predict_proba(queries[3:4])[0]
    np.testing.assert_allclose(single_probabilities, probabilities[3], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["prototype", "paper-5way"])
def test_score_equals_evaluate_on_same_episode(models, model_name):
    images, labels = make_drawings(range(5), range(6))
    episodes = EpisodeLoader(np.stack(images), labels, 5, 1, 5, seed=0).take(1)
    episode = episodes[0]
    classifier = Classifier(models[model_name]).fit(episode.support_inputs, episode.support_labels)
    expected = classifier.score(episode.query_inputs, episode.query_labels)
    repeated_episodes = replace(  # evaluate needs two episodes for its interval
        episodes, positions=episodes.positions.repeat(2, 0), classes=episodes.classes.repeat(2, 0)
    )
    score = reptile.evaluate(models[model_name], repeated_episodes)
    assert score.accuracy == pytest.approx(expected)


def test_predict_does_not_favor_larger_classes():
    class_sizes = [1, 12] * 10
    pairs = [(label, index) for label, size in enumerate(class_sizes) for index in range(size)]
    images = [draw_scribble(0, label, index) for label, index in pairs]
    classifier = Classifier(adapt=False).fit(images, [label for label, _ in pairs])
    queries, _ = make_similar_drawings(range(20), range(20, 35))
    is_large_class = classifier.predict(queries) % 2
    assert 0.35 < is_large_class.mean() < 0.65


def test_predict_rejects_single_image_array(classifier):
    with pytest.raises(UserError, match="even for one"):
        classifier.predict(np.zeros((64, 64, 3)))


def test_predict_accepts_binary_files(classifier):
    files = [io.BytesIO(encode_image(image)) for image in QUERIES]
    assert classifier.judge(files) == classifier.judge(QUERIES)
    assert classifier.predict(files).tolist() == classifier.predict(QUERIES).tolist()


def test_predict_raises_for_unreadable_query(classifier, tmp_path):
    with pytest.raises(UserError, match=r"missing\.png"):
        classifier.predict([QUERIES[0], tmp_path / "missing.png"])


def test_predict_proba_is_thread_safe(classifier):
    expected = [classifier.predict_proba([query]) for query in QUERIES] * 3
    unused_copy = pickle.loads(pickle.dumps(classifier))  # so that its first calls race too
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda query: unused_copy.predict_proba([query]), QUERIES * 3))
    np.testing.assert_array_equal(actual, expected)


def test_transform_returns_unit_embeddings(classifier):
    np.testing.assert_allclose(np.linalg.norm(classifier.transform(QUERIES), axis=1), 1, rtol=1e-5)


def test_transform_uses_unadapted_model_before_fit(classifier):
    unfitted = Classifier()
    np.testing.assert_array_equal(unfitted.transform(QUERIES), classifier.transform(QUERIES))
    assert not hasattr(unfitted, "classes_")


@pytest.mark.slow
def test_transform_requires_fit_with_linear_head(models):
    with pytest.raises(UserError, match="Call fit first"):
        Classifier(models["tutorial"]).transform(QUERIES)


def test_fit_accepts_enum_labels():
    shape = Enum("Shape", {"first": "circle", "second": "square"}, type=str)
    images, _ = make_similar_drawings(range(2), [0])
    assert Classifier().fit(images, list(shape)).predict(images).tolist() == ["circle", "square"]


def test_fit_accepts_binary_files_and_string_dtype_labels(tmp_path):
    images, _ = make_drawings(range(3), [0])
    files = [io.BytesIO(encode_image(image)) for image in images]
    labels = np.array(["a", "b", "猫"], np.dtypes.StringDType())
    Classifier().fit(files[:2], labels[:2]).add(files[2:], labels[2:]).save(tmp_path / "c.h5")
    assert Classifier.load(tmp_path / "c.h5").score(images, labels) == 1


def test_fit_rejects_single_class():
    with pytest.raises(UserError, match="At least 2 classes"):
        Classifier().fit(*make_drawings([0], [0, 1]))


def test_fit_prints_nothing_when_quiet(capsys):
    Classifier(quiet=True).fit(*make_drawings(range(2), [0]))
    assert "Model:" not in capsys.readouterr().err


def test_score_rejects_labels_of_other_type(classifier):
    with pytest.raises(UserError, match="text"):
        classifier.score(QUERIES[:2], ["0", "1"])


def test_fit_folder_names_class_without_images(tmp_path, capsys):
    (write_drawings(tmp_path) / "forgotten").mkdir()
    Classifier(adapt=False).fit_folder(tmp_path)
    assert "no images: forgotten" in capsys.readouterr().err


def test_fit_folder_pools_splits(tmp_path):
    write_class_directories(tmp_path / "train", ["a", "b"], drawing_index=0)
    write_class_directories(tmp_path / "test", ["a", "b"], drawing_index=1)
    assert Classifier().fit_folder(tmp_path).classes_.tolist() == ["a", "b"]


def test_fit_folder_uses_named_manifest_columns(tmp_path):
    manifest_path = write_ambiguous_manifest(tmp_path)
    classifier = Classifier(adapt=False).fit_folder(
        manifest_path, path_column="front", label_column="shape"
    )
    assert classifier.predict(QUERIES[:2]).tolist() == ["shape0", "shape1"]


@pytest.mark.parametrize(
    ("added_paths", "new_classes"),
    [
        (["Fruit/Apple"], []),
        (["wrapped/Fruit/Apple", "wrapped/Fruit/Pear"], ["Fruit/Pear"]),
        (["Juice/Orange"], ["Juice/Orange"]),
        (["train/Apple"], []),
        (["Apple", "Rose"], ["Rose"]),
        (["Fruit/Red/Apple", "Veg/Leek"], []),
        (["Fruit/Apple", "Juice/Apple/Cloudy"], ["Juice/Apple/Cloudy"]),
    ],
)
def test_fit_folder_aligns_added_class_names(tmp_path, added_paths, new_classes):
    known_classes = ["Fruit/Apple", "Veg/Leek"]
    first_directory = write_class_directories(tmp_path / "first", known_classes, drawing_index=0)
    added_directory = write_class_directories(tmp_path / "more", added_paths, drawing_index=1)
    classifier = Classifier(adapt=False).fit_folder(first_directory)
    classifier.fit_folder(added_directory, add=True)
    assert classifier.classes_.tolist() == sorted(known_classes + new_classes)


def test_fit_folder_keeps_equal_names_in_other_directory_apart(tmp_path):
    tomato = write_class_directories(tmp_path / "a", ["Tomato/healthy", "Tomato/blight"], 0)
    potato = write_class_directories(tmp_path / "b", ["Potato/healthy", "Potato/rust"], 1)
    Classifier(adapt=False).fit_folder(tomato).save(tmp_path / "c.h5")
    classifier = Classifier.load(tmp_path / "c.h5").fit_folder(potato, add=True)
    expected = ["Potato/healthy", "Potato/rust", "Tomato/blight", "Tomato/healthy"]
    assert classifier.classes_.tolist() == expected
    assert classifier.predict([tomato / "Tomato/blight/1.png"]).tolist() == ["Tomato/blight"]


def test_fit_folder_merges_equal_names_in_same_directory(tmp_path):
    first = write_class_directories(tmp_path / "a", ["Tomato/healthy", "Tomato/blight"], 0)
    second = write_class_directories(tmp_path / "b", ["Tomato/healthy", "Tomato/rust"], 1)
    classifier = Classifier(adapt=False).fit_folder(first).fit_folder(second, add=True)
    assert classifier.classes_.tolist() == ["blight", "healthy", "rust"]


def test_add_names_existing_classes_that_gain_examples(capsys):
    classifier = Classifier(adapt=False).fit(*make_drawings(range(2), range(1)))
    classifier.add(*make_drawings(range(1, 3), range(1, 2)))
    assert "Adding examples to existing classes: 1." in capsys.readouterr().err


def test_add_equals_fit_on_all_examples_after_load(classifier, tmp_path):
    Classifier(adapt=False).fit(*make_drawings(range(6), range(5))).save(tmp_path / "c.h5")
    extended = Classifier.load(tmp_path / "c.h5").set_params(adapt=False)
    extended.add(*make_drawings(range(6, 10), range(5)))
    assert extended.judge(QUERIES) == classifier.judge(QUERIES)


def test_add_relabels_repeated_image():
    images, labels = make_drawings(range(3), range(3))
    state = Classifier(adapt=False).fit(images, labels).add(images[:2], [0, 2]).state
    assert np.bincount(state.labels).tolist() == [2, 3, 4]


def test_load_restores_predictions(classifier, tmp_path):
    classifier.save(tmp_path / "c.h5")
    loaded = Classifier.load(tmp_path / "c.h5")
    assert loaded.judge(QUERIES, top=2) == classifier.judge(QUERIES, top=2)


def test_load_returns_unfitted_classifier_for_model():
    loaded = Classifier.load("handwriting")
    assert isinstance(loaded.model, Model)
    assert not hasattr(loaded, "classes_")


def test_pickle_restores_predictions(classifier):
    restored = pickle.loads(pickle.dumps(classifier))
    assert restored.judge(QUERIES, top=2) == classifier.judge(QUERIES, top=2)


@pytest.mark.parametrize(
    ("method_name", "file_name"), [("save", "c.h5"), ("export", "classifier.tflite")]
)
def test_writer_refuses_output_reserved_elsewhere(classifier, tmp_path, method_name, file_name):
    path = tmp_path / file_name
    with reserve_output_path(path, "classifier", overwrite=False), ThreadPoolExecutor(1) as pool:
        error = pool.submit(getattr(classifier, method_name), path).exception()
    assert isinstance(error, UserError)
    assert "Another process is writing" in str(error)
    assert list(tmp_path.iterdir()) == []
