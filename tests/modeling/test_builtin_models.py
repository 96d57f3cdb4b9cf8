import numpy as np

from reptile import Model
from reptile.modeling import builtin_models
from reptile.system.hdf5 import serialize_hdf5


def test_photographs_model_is_small_correction_of_published_weights(encoder):
    published = Model.load("dinov2-small").parameters.weights
    correction = Model.load("photographs").parameters.weights - published
    assert 0 < np.linalg.norm(correction) < 0.1 * np.linalg.norm(published)


def test_compress_correction_preserves_low_rank_change(encoder, tmp_path, monkeypatch):
    published = Model.load("dinov2-small").parameters.weights
    model = Model.load("photographs")
    weights = model.parameters.weights
    arrays = {"marks": model.fingerprints, **builtin_models.compress_correction(weights)}
    (tmp_path / "correction.h5").write_bytes(serialize_hdf5("correction", {}, arrays))
    monkeypatch.setattr(builtin_models, "CORRECTION_PATH", tmp_path / "correction.h5")
    restored, _ = builtin_models.load_encoder_weights("photographs")
    assert np.linalg.norm(restored - weights) < 0.01 * np.linalg.norm(weights - published)
