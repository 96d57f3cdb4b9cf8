"""A Gaussian process posterior, computed from the textbook's kernel-space formulas."""

from typing import NamedTuple

import numpy as np


class GaussianProcessCase(NamedTuple):
    """Rows 0 to 5 may be support rows, and rows 6 to 9 are the queries."""

    outputs: np.ndarray
    targets: np.ndarray
    means: np.ndarray
    variances: np.ndarray


def make_gaussian_process_case(support_count, feature_count, seed):
    rng = np.random.default_rng(seed)
    outputs = rng.normal(size=(10, 2 + feature_count))
    outputs[:, 1] = 0.5  # the noise's standard deviation
    targets = rng.normal(size=10)
    kernel = outputs[:, 2:] @ outputs[:, 2:].T + np.eye(10) * (0.5**2 + 1e-4)
    support = slice(support_count)
    gain = kernel[6:, support] @ np.linalg.inv(kernel[support, support])
    means = outputs[6:, 0] + gain @ (targets - outputs[:, 0])[support]
    variances = np.diag(kernel[6:, 6:] - gain @ kernel[support, 6:])
    return GaussianProcessCase(outputs, targets, means, variances)
