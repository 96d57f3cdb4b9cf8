import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from reptile import Classifier, Regressor, UserError
from tests.inference.drawings import make_drawings

IMAGES, LABELS = make_drawings(range(4), range(4))


def test_classifier_works_in_cross_val_score():
    pipeline = make_pipeline(Classifier(adapt=False))
    assert cross_val_score(pipeline, np.stack(IMAGES), LABELS, cv=2).mean() > 0.8


def test_classifier_accepts_x_and_y_keywords():
    classifier = Classifier(adapt=False).fit(X=IMAGES, y=LABELS)
    assert classifier.predict(X=IMAGES).tolist() == LABELS
    assert classifier.score(X=IMAGES, y=LABELS) == 1


def test_score_applies_sample_weight(classifier):
    assert classifier.score(IMAGES[:2], [0, 1], sample_weight=[3, 1]) == 0.75


@pytest.mark.parametrize("sample_weight", [[1], [0, 0], [1, np.nan], ["a", "b"]])
def test_score_rejects_invalid_sample_weight(classifier, sample_weight):
    with pytest.raises(UserError, match="sample_weight must"):
        classifier.score(IMAGES[:2], [0, 1], sample_weight=sample_weight)


def test_set_params_keeps_fitted_state(classifier):
    copy = pickle.loads(pickle.dumps(classifier)).set_params(quiet=True)
    assert copy.get_params()["quiet"]
    assert copy.judge(IMAGES[:2]) == classifier.judge(IMAGES[:2])


def test_set_params_rejects_unknown_name():
    with pytest.raises(UserError, match="no parameter 'alpha'"):
        Classifier().set_params(alpha=1)


def test_clone_discards_fitted_state(classifier):
    assert not hasattr(clone(classifier), "classes_")


@pytest.mark.parametrize("estimator", [Classifier(), Regressor("unused")], ids=type)
def test_predict_raises_not_fitted_error_before_fit(estimator):
    with pytest.raises(NotFittedError, match="Call fit first") as raised:
        estimator.predict(IMAGES)
    assert isinstance(raised.value, UserError)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), NotFittedError)


SCRIPT_WITHOUT_SKLEARN = """
import sys, reptile
classifier = reptile.Classifier()
assert not hasattr(classifier, "classes_")
assert "sklearn" not in sys.modules
sys.modules["sklearn"] = None
try:
    classifier.predict(["query.png"])
except reptile.UserError as error:
    print(error)
"""


def test_not_fitted_error_does_not_require_sklearn():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT_WITHOUT_SKLEARN], text=True)
    assert "Call fit first" in output
