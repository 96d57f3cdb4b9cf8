import numpy as np

from pipeline import ship
from reptile import Model


def test_install_builtin_model_writes_drawing_model_without_moments(tmp_path, monkeypatch):
    monkeypatch.setattr(ship, "HANDWRITING_PATH", tmp_path / "handwriting.h5")
    model = Model.load()
    parameters = model.parameters._replace(moments=np.ones_like(model.parameters.weights))
    ship.install_builtin_model(model.with_parameters(parameters))
    installed_model = Model.load(tmp_path / "handwriting.h5")
    assert installed_model.parameters.moments.size == 0
    np.testing.assert_array_equal(installed_model.parameters.weights, model.parameters.weights)
