"""The encoder against embeddings from its publisher's implementation."""

from pathlib import Path

import numpy as np

from reptile import Model
from reptile.backend.dinov2 import build_frozen_blocks
from reptile.backend.predictor import create_predictor
from reptile.data.encoder.quantized import encode_photo
from tests.support.images import make_photo

EXPECTED_EMBEDDINGS = np.loadtxt(Path(__file__).with_name("dinov2.txt"))
PIXELS = np.array([make_photo(seed, (224, 224)) for seed in range(2)])


def test_keras_encoder_matches_published_embeddings(encoder):
    model = Model.load("dinov2-small")
    tokens = build_frozen_blocks()(PIXELS.astype(np.float32)).numpy()
    embeddings = create_predictor(model).compute_candidate_outputs(model, tokens)
    np.testing.assert_allclose(embeddings, EXPECTED_EMBEDDINGS, atol=2e-5)


def test_quantized_encoder_approximates_published_embeddings(encoder):
    model = Model.load("dinov2-small")
    tokens = np.array([encode_photo(pixels) for pixels in PIXELS])
    embeddings = create_predictor(model).compute_outputs(model, tokens)
    assert (embeddings * EXPECTED_EMBEDDINGS).sum(1).min() > 0.99
