import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from reptile import UserError
from reptile.config import load_recipe
from reptile.modeling.calibration import Calibration
from reptile.modeling.heads import create_classification_head, create_head
from tests.support.gaussian_process import make_gaussian_process_case

PROTOTYPE_HEAD = create_head(load_recipe("quick"))
CALIBRATION = Calibration(temperatures={1: 1.0}, mean_similarity=0.8)


def test_prototype_head_matches_ridge_regression_on_class_means():
    support = np.random.default_rng(0).random((12, 30), np.float32)
    labels = np.arange(12) % 4
    prototypes = normalize([support[labels == label].mean(0) for label in range(4)])
    expected = Ridge(4, fit_intercept=False).fit(prototypes, np.eye(4)).coef_
    weights = PROTOTYPE_HEAD.fit_readout(support, labels, CALIBRATION).weights
    np.testing.assert_allclose(normalize(weights), normalize(expected), atol=1e-5)


@pytest.mark.parametrize("way_count", [2, 20, 500])
def test_prototype_head_logit_scale_is_independent_of_way_count(way_count):
    support = normalize(np.random.default_rng(0).random((way_count, 30), np.float32))
    logits = PROTOTYPE_HEAD.predict_queries(support, np.arange(way_count), support, CALIBRATION)
    assert np.diag(logits).mean() == pytest.approx(PROTOTYPE_HEAD.network.scale, rel=1e-3)


def test_prototype_head_does_not_favor_large_classes_when_uncalibrated():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(40, 64)) + 1
    support_labels = np.arange(40).repeat([1, 20] * 20)  # odd classes are large
    support, queries = (
        normalize(centers[labels] + rng.normal(0, 1.5, (len(labels), 64)))
        for labels in (support_labels, np.arange(40).repeat(30))
    )
    logits = PROTOTYPE_HEAD.predict_queries(support, support_labels, queries, Calibration())
    assert np.mean(logits.argmax(1) % 2) < 0.65


@pytest.mark.parametrize("width", [8, 50])
def test_ridge_head_matches_class_balanced_ridge_regression(width):
    labels = np.arange(4).repeat([1, 3, 5, 11])
    support = normalize(np.random.default_rng(0).normal(size=(20, width))).astype(np.float32)
    sample_weights = 5 / np.bincount(labels)[labels]
    centered = support - np.average(support, 0, sample_weights)
    penalty = 0.1 * np.average((centered**2).sum(1), weights=sample_weights)
    expected = Ridge(penalty).fit(support, np.eye(4)[labels], sample_weights).predict(support)
    head = create_head(load_recipe("pretrained"))
    logits = head.predict_queries(support, labels, support, Calibration())
    np.testing.assert_allclose(logits / head.network.scale + 1 / 4, expected, atol=1e-4)


@given(st.integers(0, 6), st.integers(1, 9), st.integers(0, 99))
def test_gaussian_process_head_matches_kernel_space_posterior(support_count, width, seed):
    case = make_gaussian_process_case(support_count, width, seed)
    actual = create_head(load_recipe("table")).predict_distribution(
        case.outputs[:support_count], case.targets[:support_count], case.outputs[6:]
    )
    np.testing.assert_allclose(actual, (case.means, np.sqrt(case.variances)), atol=1e-6)


def test_linear_head_rejects_more_classes_than_outputs():
    with pytest.raises(UserError, match="5 outputs, too few for 6"):
        create_classification_head(load_recipe("paper-5way")).validate_way_count(6)


def test_create_classification_head_rejects_regression_recipe():
    with pytest.raises(UserError, match="has no classes"):
        create_classification_head(load_recipe("table"))
