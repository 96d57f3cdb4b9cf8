"""Score statsmodels' linear mixed model on the episodes that `benchmarks.tables` saves.

Prints one JSON object: the MSE with a random intercept, and with a random slope as well.

    python mixed_model.py EPISODES.npz
"""

import json
import sys
import warnings

import numpy as np
from statsmodels.regression.mixed_linear_model import MixedLM


def compute_mse(data: dict[str, np.ndarray], random_columns: list[int]) -> float:
    """Fit on the training rows, and predict each episode's queries from its support rows.

    Args:
        data: The saved arrays. `query_rows` is padded with -1.
        random_columns: The design matrix's columns with random effects; 0 is the intercept.

    Returns:
        The mean over episodes of the mean squared error.
    """
    targets = data["targets"].astype(float)
    fixed_design = np.column_stack([np.ones(len(targets)), data["features"]])
    random_design = fixed_design[:, random_columns]
    rows = data["train_rows"]
    model = MixedLM(targets[rows], fixed_design[rows], data["task_ids"][rows], random_design[rows])
    result = model.fit()
    residuals = targets - fixed_design @ result.fe_params
    errors = []
    for support_rows, padded_rows in zip(data["support_rows"], data["query_rows"], strict=True):
        query_rows = padded_rows[padded_rows >= 0]
        support_design = random_design[support_rows]
        noise_covariance = result.scale * np.eye(len(support_rows))
        covariance = support_design @ result.cov_re @ support_design.T + noise_covariance
        coefficients = np.linalg.solve(covariance, residuals[support_rows])
        effects = result.cov_re @ support_design.T @ coefficients
        errors.append(np.mean((residuals[query_rows] - random_design[query_rows] @ effects) ** 2))
    return float(np.mean(errors))


def main() -> None:
    """Print the two errors."""
    warnings.simplefilter("ignore")
    data = dict(np.load(sys.argv[1]))
    slope_column = 1 + int(data["slope_column"])
    errors = {"intercept": compute_mse(data, [0]), "slope": compute_mse(data, [0, slope_column])}
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
