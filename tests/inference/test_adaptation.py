import numpy as np
import pytest

from reptile import Classifier, Model
from reptile.inference import adaptation
from reptile.inference.adaptation import FineTuner, FineTuningConfig
from tests.inference.drawings import make_similar_drawings


@pytest.fixture(scope="module")
def support_set():
    return make_similar_drawings(range(16), range(5))


@pytest.mark.slow
def test_fine_tuning_improves_accuracy_on_similar_classes(support_set):
    test_set = make_similar_drawings(range(16), range(5, 25))
    baseline_accuracy = Classifier(adapt=False).fit(*support_set).score(*test_set)
    accuracy = Classifier().fit(*support_set).score(*test_set)
    assert accuracy > baseline_accuracy + 0.02


@pytest.mark.slow
def test_fine_tuning_is_discarded_when_harmful(support_set, monkeypatch):
    divergent_config = FineTuningConfig(
        learning_rate_scale=300, max_epochs=6, max_steps=6, max_learning_rate=np.inf
    )
    monkeypatch.setattr(adaptation, "FROM_SCRATCH_CONFIG", divergent_config)
    assert not Classifier().fit(*support_set).state.is_adapted


@pytest.mark.parametrize("class_sizes", [[2, 2], [1, 1, 500], [500] * 3, [2] * 1000])
def test_fine_tuner_bounds_example_count(class_sizes):
    labels = np.arange(len(class_sizes)).repeat(class_sizes)
    recipe = FineTuner(Model.load(), labels, labels).recipe
    assert recipe.meta.steps * recipe.inner.steps * recipe.task.ways * recipe.task.shots <= 4000
