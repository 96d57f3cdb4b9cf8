import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_score

import reptile
from reptile import Classifier, Regressor, UserError
from tests.support.datasets import VISIT_COLUMNS, make_visit_table

SITE = VISIT_COLUMNS["task"]
SINGLE_SITE_TABLE = make_visit_table(1, seed=2)
FEATURE_ROWS = np.array([SINGLE_SITE_TABLE["dose"], SINGLE_SITE_TABLE["ward"]], object).T
TARGETS = SINGLE_SITE_TABLE["score"]


def select_rows(table, indices):
    return {name: np.asarray(column)[indices] for name, column in table.items()}


@pytest.fixture(scope="module")
def regressor(regression_run):
    """Fitted on the first five rows of one site. Tests must not change it."""
    return Regressor(regression_run["run"]).fit(X=FEATURE_ROWS[:5], y=TARGETS[:5])


@pytest.fixture(scope="module")
def three_site_predictions(regression_run):
    """The queries and predictions for two sites with six support rows each, and one with none."""
    table = make_visit_table(3, seed=1, first_task=100)
    sites = np.array(table[SITE])
    support_indices = np.concatenate(
        [np.flatnonzero(sites == site)[:6] for site in ("site 100", "site 101")]
    )
    queries = select_rows(table, np.setdiff1d(np.arange(len(sites)), support_indices))
    regressor = Regressor(regression_run["run"]).fit(select_rows(table, support_indices))
    return queries, regressor.estimate(queries)


def test_estimate_uses_support_rows_of_same_task(three_site_predictions):
    queries, predictions = three_site_predictions
    has_support = queries[SITE] != "site 102"
    assert predictions.known.tolist() == np.where(has_support, 6, 0).tolist()
    assert np.mean((predictions.value - queries["score"])[has_support] ** 2) < 9


def test_estimate_widens_interval_without_support_rows(three_site_predictions):
    _, predictions = three_site_predictions
    widths = predictions.high - predictions.low
    assert widths[predictions.known > 0].max() < widths[predictions.known == 0].min()


@pytest.mark.parametrize(
    ("support_ids", "query_ids", "expected_sizes"),
    [
        (["1", "1.0", "1.0", "1.10"], ["1.0"], [2]),
        (["1.0", "1.0", "1.10"], ["1", "1.0", "1.10"], [0, 2, 1]),
        (["1", "1.10"], ["1.0", "1.10"], [0, 1]),
        (["1.0", "1", "2.0"], ["1", "2"], [2, 1]),
    ],
)
def test_estimate_merges_integer_spellings_only_among_integer_task_ids(
    regression_run, support_ids, query_ids, expected_sizes
):
    support = select_rows(SINGLE_SITE_TABLE, range(len(support_ids))) | {SITE: support_ids}
    queries = select_rows(SINGLE_SITE_TABLE, range(len(query_ids))) | {SITE: query_ids}
    predictions = Regressor(regression_run["run"]).fit(support).estimate(queries)
    assert predictions.known.tolist() == expected_sizes


def test_estimate_names_rows_with_unexpected_missing_feature(regressor, capsys):
    regressor.estimate({"dose": [1.0, None], "ward": ["north", "north"]})
    assert "dose has no value in rows 2" in capsys.readouterr().err


def test_regressor_works_in_cross_val_score(regressor):
    folds = KFold(3, shuffle=True, random_state=0)
    assert cross_val_score(clone(regressor), FEATURE_ROWS, TARGETS, cv=folds).mean() > 0.7


def test_pickle_restores_predictions(regressor):
    expected = regressor.predict(FEATURE_ROWS[5:])[2]
    restored = pickle.loads(pickle.dumps(regressor))
    assert restored.predict(FEATURE_ROWS[7:8]) == pytest.approx(expected, abs=1e-3)


def test_predict_is_thread_safe(regressor):
    queries = [FEATURE_ROWS[index : index + 1] for index in range(5, 12)] * 3
    expected = [regressor.predict_interval(query) for query in queries]
    unused_copy = pickle.loads(pickle.dumps(regressor))  # so that its first calls race too
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(unused_copy.predict_interval, queries))
    np.testing.assert_array_equal(actual, expected)


def test_predict_names_missing_column(regressor):
    with pytest.raises(UserError, match="no column 'ward'"):
        regressor.predict({"dose": [1.0]})


def test_score_equals_sklearn_with_sample_weight(regressor):
    weights = np.arange(len(TARGETS))
    expected = r2_score(TARGETS, regressor.predict(FEATURE_ROWS), sample_weight=weights)
    assert regressor.score(FEATURE_ROWS, TARGETS, sample_weight=weights) == pytest.approx(expected)


@pytest.mark.parametrize("constant", [50.0, 0.1])
def test_score_is_zero_for_mispredicted_constant_target(regressor, constant):
    assert regressor.score(FEATURE_ROWS[:3], [constant] * 3) == 0


def test_score_is_one_for_exactly_predicted_constant_target(regressor):
    rows = FEATURE_ROWS[[6, 6]]
    assert regressor.score(rows, regressor.predict(rows)) == 1


def test_score_rejects_missing_target(regressor):
    with pytest.raises(UserError, match="y has missing values at indices 1"):
        regressor.score(FEATURE_ROWS[:2], [1.0, np.nan])


def test_fit_reports_skipped_support_rows(regression_run, capsys):
    support = {SITE: ["a", "", "a", "a"], "dose": [1, 2, 3, 4], "ward": ["north"] * 4}
    regressor = Regressor(regression_run["run"]).fit(support, [40, 41, np.nan, 43])
    messages = capsys.readouterr().err
    assert f"with no {SITE}: 2." in messages
    assert "with no score: 3." in messages
    assert regressor.estimate(select_rows(support, [0])).known.tolist() == [2]


def test_fit_rejects_classification_model():
    with pytest.raises(UserError, match="this is a classification model"):
        Regressor("handwriting").fit()


def test_classifier_rejects_regression_model(regression_run, drawing_directory):
    with pytest.raises(UserError, match="has no classes"):
        Classifier(regression_run["run"]).fit_folder(drawing_directory)


@pytest.fixture(scope="module")
def sine_result(tmp_path_factory):
    overrides = {"evaluation.episodes": 60, "evaluation.validations": 0, "cluster.workers": 1}
    run_directory = tmp_path_factory.mktemp("sines")
    return reptile.train("sines", "paper-sines", out=run_directory, steps=60, settings=overrides)


@pytest.mark.ray
def test_fine_tuning_reduces_error_on_sines(sine_result):
    points = sine_result.held_out[0].to_dict()["by_shots"]
    mse_by_shots = {point["shots"]: point["mse"] for point in points}
    assert mse_by_shots[20] < mse_by_shots[0] / 2


@pytest.mark.ray
@pytest.mark.parametrize("target", [3, -3])
def test_predict_follows_support_target_when_fine_tuning(sine_result, target):
    [value] = Regressor(sine_result.model).fit([[0.0]], [target]).predict([[0.0]])
    assert value / target > 0.25
