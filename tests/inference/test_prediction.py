import numpy as np
from PIL import Image

from reptile import Classifier
from reptile.data.parallel_reader import LazyInput
from tests.inference.drawings import make_drawings, make_video_frames
from tests.support.images import make_photo
from tests.support.page_images import PAGE_STYLES, photograph_drawing


def get_matches(classifier, queries):
    return np.array([prediction.match for prediction in classifier.judge(queries)])


def test_judge_accepts_known_classes(classifier):
    predictions = classifier.judge(make_drawings(range(10), range(5, 15))[0])
    assert np.mean([prediction.match for prediction in predictions]) > 0.9
    assert np.mean([prediction.probability for prediction in predictions]) > 0.8


def test_judge_rejects_unknown_classes(classifier):
    predictions = classifier.judge(make_drawings(range(10, 20), range(5, 15))[0])
    assert np.mean([prediction.match for prediction in predictions]) < 0.3
    assert np.mean([prediction.probability for prediction in predictions]) < 0.35


def test_judge_labels_equal_predict(classifier):
    queries, _ = make_drawings(range(20), [5, 6])
    labels = [prediction.label for prediction in classifier.judge(queries)]
    assert labels == classifier.predict(queries).tolist()


def test_judge_ranks_top_labels_by_probability(classifier):
    queries, _ = make_drawings(range(3), [9])
    predictions = classifier.judge(queries, top=3)
    rankings = np.argsort(-classifier.predict_proba(queries), axis=1)
    for prediction, ranking in zip(predictions, rankings, strict=True):
        assert [label for label, _ in prediction.top] == ranking[:3].tolist()
        assert prediction.top[0] == (prediction.label, prediction.probability)


def test_judge_separates_unknown_classes_with_one_shot():
    classifier = Classifier().fit(*make_drawings(range(3), [0]))
    queries, labels = make_drawings(range(12), range(1, 9))
    matches = get_matches(classifier, queries)
    is_known = np.array(labels) < 3
    assert matches[is_known].mean() > 0.7
    assert matches[~is_known].mean() < 0.4


def test_judge_rejects_blank_images_and_photos_among_drawings(classifier):
    almost_blank = Image.new("L", (9, 9), 255)
    almost_blank.putpixel((0, 0), 254)
    blank_pages = [
        photograph_drawing(almost_blank, 1, **PAGE_STYLES[style])
        for style in ("plain", "ruled, pencil")
    ]
    noise = np.random.default_rng(0).integers(0, 256, (99, 99, 3), np.uint8)
    queries = [Image.new("L", (50, 50), 255), *blank_pages, noise, make_photo(1)]
    for prediction in classifier.judge(queries):
        assert not prediction.match
        assert prediction.probability == 0


def test_judge_accepts_photos_when_one_class_is_photos():
    images, labels = make_drawings(range(12), range(3))
    photos = [make_photo(seed) for seed in range(3)]
    classifier = Classifier(adapt=False).fit(images + photos, labels + [99] * 3)
    assert all(prediction.probability > 0 for prediction in classifier.judge(photos))


def test_judge_accepts_known_classes_despite_near_duplicate_examples():
    images, labels = make_drawings(range(10), range(5))
    classifier = Classifier(adapt=False).fit(make_video_frames(images, 0.3), labels * 3)
    queries, _ = make_drawings(range(10), range(5, 15))
    assert get_matches(classifier, queries).mean() > 0.85


def test_judge_ignores_copies_of_single_example():
    images, labels = make_drawings(range(10), [0])
    queries, _ = make_drawings(range(10), range(1, 6))
    expected = get_matches(Classifier(adapt=False).fit(images, labels), queries)
    actual = get_matches(Classifier(adapt=False).fit(images * 5, labels * 5), queries)
    np.testing.assert_array_equal(actual, expected)


def test_predict_batches_collects_errors_when_no_query_is_readable(classifier):
    [batch] = classifier.predict_batches([LazyInput("a.png", b""), LazyInput("b.png", b"text")])
    assert len(batch.errors) == 2
    assert batch.get_predictions(classifier.state, top=1) == []
