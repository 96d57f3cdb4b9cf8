import numpy as np
import pytest

from reptile.modeling.calibration import Calibration, fit_temperature, log_softmax

CALIBRATION = Calibration(temperatures={1: 2.0, 5: 1.0})


def test_fit_temperature_matches_closed_form():
    # Correct three times in four with a margin of 2, so sigmoid(2 / T) must be 3 / 4.
    logits = np.tile([2.0, 0.0], (400, 1))
    labels = np.tile([0, 0, 0, 1], 100)
    assert fit_temperature(logits, labels) == pytest.approx(2 / np.log(3), rel=0.07)


@pytest.mark.parametrize("temperature", [0.3, 1, 4])
def test_fit_temperature_recovers_sampling_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2 * temperature, (4000, 5))
    labels = (log_softmax(logits / temperature) + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(logits, labels) == pytest.approx(temperature, rel=0.1)


def test_get_temperature_interpolates_at_harmonic_mean_of_class_sizes():
    assert CALIBRATION.get_temperature(np.repeat([0, 1], [2, 6])) == pytest.approx(1.5)


def test_get_temperature_is_constant_beyond_fitted_shots():
    assert CALIBRATION.get_temperature(np.repeat([0, 1], 50)) == 1


def test_calibration_from_dict_reads_released_keys():
    saved = {"temperatures": {"1": 2.0}, "similarity": 0.5, "widenings": {"0": 3.0}, "pooled": [4]}
    calibration = Calibration.from_dict(saved)
    assert calibration == Calibration({1: 2.0}, 0.5, {0: 3.0}, (4,))
    assert calibration.to_dict() == saved
