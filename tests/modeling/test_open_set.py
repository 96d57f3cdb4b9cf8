import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import normalize

from reptile.modeling.calibration import Calibration
from reptile.modeling.open_set import (
    OpenSetDetector,
    create_distance_prior,
    fit_class_distance,
    fit_rejection_threshold,
)

CALIBRATION = Calibration(temperatures={1: 1.0}, mean_similarity=0.8)
PRIOR = create_distance_prior(CALIBRATION, is_pessimistic_estimate=False)


def sample_embeddings(centers, count, rng):
    labels = np.arange(len(centers)).repeat(count)
    noise = rng.normal(0, 0.5, (len(labels), centers.shape[1]))
    return normalize(centers[labels] + noise).astype(np.float32), labels


@pytest.fixture(scope="module")
def centers():
    return np.random.default_rng(0).normal(size=(20, 64))


@pytest.fixture(scope="module")
def detector(centers):
    """Knows the first 10 of the 20 classes."""
    rng = np.random.default_rng(1)
    class_distance = fit_class_distance(*sample_embeddings(centers[:10], 5, rng))
    held_out, labels = sample_embeddings(centers[:10], 5, rng)
    distances = class_distance.compute_log_distances(held_out)
    is_own_class = np.eye(10, dtype=bool)[labels]
    other_distances = np.where(is_own_class, np.inf, distances).min(1)
    threshold = fit_rejection_threshold(distances[is_own_class], other_distances, PRIOR)
    return OpenSetDetector(class_distance, threshold)


def score_new_queries(detector, centers):
    queries, _ = sample_embeddings(centers, 50, np.random.default_rng(2))
    similarities = -detector.class_distance.compute_log_distances(queries)
    return detector.score_queries(queries, similarities)


def test_compute_log_distances_matches_direct_formula():
    rng = np.random.default_rng(0)
    support = normalize(rng.normal(size=(12, 20))).astype(np.float32)
    queries = normalize(rng.normal(size=(5, 20))).astype(np.float32)
    distance = fit_class_distance(support, np.arange(3).repeat(4))
    differences = queries[:, None] - support.reshape(3, 4, 20).mean(1)
    discounted = ((differences @ distance.within_class_directions.T) ** 2).sum(2)
    expected = np.log(((differences**2).sum(2) - discounted) / distance.class_scales)
    np.testing.assert_allclose(distance.compute_log_distances(queries), expected, atol=1e-4)


def test_detector_accepts_queries_of_known_classes(detector, centers):
    probabilities, is_match = score_new_queries(detector, centers[:10])
    assert is_match.mean() > 0.98
    assert probabilities.mean() > 0.9


def test_detector_rejects_queries_of_unknown_classes(detector, centers):
    probabilities, is_match = score_new_queries(detector, centers[10:])
    assert is_match.mean() < 0.02
    assert probabilities.mean() < 0.1


def test_detector_round_trips_through_arrays(detector, centers):
    restored = OpenSetDetector.from_arrays(detector.to_arrays())
    expected = score_new_queries(detector, centers)
    np.testing.assert_array_equal(score_new_queries(restored, centers), expected)


@given(st.floats(0, 10), st.floats(0.1, 1), st.integers(0, 99))
def test_fit_rejection_threshold_accepts_most_in_class_distances(class_margin, std, seed):
    distances = np.random.default_rng(seed).normal(-2, std, 1000)
    threshold = fit_rejection_threshold(distances, distances + class_margin, PRIOR)
    assert np.mean(distances <= threshold.log_distance) > 0.85


def test_fit_rejection_threshold_rises_with_class_margin():
    distances = np.random.default_rng(0).normal(-2, 0.5, 1000)
    overlapping, adjacent, distant = (
        fit_rejection_threshold(distances, distances + margin, PRIOR).log_distance
        for margin in (0, 2, 9)
    )
    assert overlapping + 0.1 < adjacent < distant - 0.1


def test_fit_rejection_threshold_follows_calibration_without_examples():
    def fit_threshold(similarity):
        calibration = Calibration(temperatures={1: 1.0}, mean_similarity=similarity)
        prior = create_distance_prior(calibration, is_pessimistic_estimate=False)
        return fit_rejection_threshold(np.zeros(0), np.zeros(0), prior).log_distance

    # Squared distances within a class are proportional to 1 − similarity.
    assert fit_threshold(0.6) - fit_threshold(0.8) == pytest.approx(np.log(2))
