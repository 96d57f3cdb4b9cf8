from dataclasses import replace

import pytest

import reptile
from reptile import Classifier, Model, UserError
from tests.inference.drawings import make_drawings


@pytest.fixture(scope="module")
def inner_loop_model():
    """The built-in model, with a recipe that fine-tunes in every episode."""
    model = Model.load()
    return replace(model, recipe=model.recipe.with_overrides({"evaluation.inner_steps": 2}))


def test_fit_skips_recipe_inner_loop_when_adapt_is_false(inner_loop_model, classifier):
    support_set = make_drawings(range(10), range(5))
    unadapted = Classifier(inner_loop_model, adapt=False).fit(*support_set)
    queries, _ = make_drawings(range(12), [9])
    assert not unadapted.state.is_adapted
    assert unadapted.judge(queries) == classifier.judge(queries)


def test_check_accepts_recipe_inner_loop_when_adapt_is_false(inner_loop_model):
    result = reptile.check(make_drawings(range(3), range(3)), model=inner_loop_model, adapt=False)
    assert result.accuracy == 1


def test_check_rejects_recipe_inner_loop_by_default(inner_loop_model):
    with pytest.raises(UserError, match=r"evaluation\.inner_steps=2"):
        reptile.check(make_drawings(range(3), range(3)), model=inner_loop_model)


@pytest.mark.slow
def test_fit_rejects_linear_head_when_adapt_is_false(models):
    with pytest.raises(UserError, match=r"--no-adapt.*only by fine-tuning"):
        Classifier(models["tutorial"], adapt=False).fit(*make_drawings(range(2), [0]))


@pytest.mark.slow
def test_fit_rejects_more_classes_than_linear_head_outputs(models):
    with pytest.raises(UserError, match=r"5 outputs.* 6"):
        Classifier(models["paper-5way"]).fit(*make_drawings(range(6), [0]))


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["paper-5way", "tutorial"])
def test_load_restores_fine_tuned_linear_head(models, model_name, tmp_path):
    classifier = Classifier(models[model_name]).fit(*make_drawings(range(4), [0, 1]))
    classifier.save(tmp_path / "c.h5")
    queries, _ = make_drawings(range(4), [2, 3])
    assert Classifier.load(tmp_path / "c.h5").judge(queries) == classifier.judge(queries)
