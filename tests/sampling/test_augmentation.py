import numpy as np

from reptile.config import AugmentationConfig
from reptile.sampling.augmentation import drop_patch_tokens, list_orientations, orient_images


def test_orient_images_gives_eight_distinct_orientations():
    image = np.arange(9).reshape(3, 3, 1)
    config = AugmentationConfig(rotated_classes=True, mirrored_classes=True)
    images = {orient_images(image, value).tobytes() for value in list_orientations(config)}
    assert len(images) == 8


def test_drop_patch_tokens_keeps_class_token_first():
    tokens = np.broadcast_to(np.arange(17)[:, None], (2, 3, 17, 1))
    retained = drop_patch_tokens(tokens, 0.75, np.random.default_rng(0))
    assert retained.shape == (2, 3, 5, 1)
    assert (retained[:, :, 0] == 0).all()
    assert (retained[:, :, 1:] > 0).all()
