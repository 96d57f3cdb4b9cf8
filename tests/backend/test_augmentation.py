import numpy as np

from reptile.backend.augmentation import augment_images
from reptile.backend.runtime import tf
from reptile.sampling.augmentation import WARP_TERM_COUNT

IMAGES = np.random.default_rng(0).random((2, 9, 9, 3), np.float32)


def shift_images(x_shift):
    coefficients = np.zeros((2, 2, WARP_TERM_COUNT), np.float32)
    coefficients[:, 1, 0] = x_shift
    return augment_images(tf.constant(IMAGES), tf.constant(coefficients), tf.zeros((2, 2, 3)))


def test_augment_images_is_identity_with_zero_coefficients():
    np.testing.assert_allclose(shift_images(0), IMAGES, atol=3e-3)


def test_augment_images_shifts_by_one_pixel():
    one_pixel = 2 / 8  # the 9 pixels span −1 to 1
    np.testing.assert_allclose(shift_images(one_pixel)[:, :, :-1], IMAGES[:, :, 1:], atol=3e-3)
