import pytest

from reptile import Classifier, EpisodeLoader, Learner, Model
from tests.inference.drawings import make_drawings


@pytest.fixture(scope="package")
def classifier():
    """Ten classes of five drawings each, without fine-tuning. Tests must not change it."""
    return Classifier(adapt=False).fit(*make_drawings(range(10), range(5)))


@pytest.fixture(scope="package")
def models(store):
    """The built-in model, and two with a linear head after one meta-step."""
    models = {"prototype": Model.load()}
    overrides = {"network.widths": [8, 8], "evaluation.inner_steps": 30, "inner.rate": 0.01}
    for recipe_name in ("paper-5way", "tutorial"):
        learner = Learner(recipe_name, settings=overrides)
        learner.step(EpisodeLoader.from_store(store, queries=5, seed=0).batch(1))
        models[recipe_name] = learner.model
    return models
