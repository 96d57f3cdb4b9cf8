"""Synthetic feature vectors and tables."""

import csv

import numpy as np

VISIT_COLUMNS = {"task": "<b>site</b>", "target": "score"}


def make_feature_dataset(class_count=30, example_count=12, seed=0):
    """Return 16 features and labels: 4 features encode the class, and 12 are noise."""
    rng = np.random.default_rng(seed)
    labels = np.arange(class_count).repeat(example_count)
    signal = rng.normal(size=(class_count, 4))[labels] + rng.normal(0, 0.15, (len(labels), 4))
    noise = rng.normal(0, 3, (len(labels), 12))
    return np.hstack([signal, noise]).astype(np.float32), labels


def make_visit_table(task_count=60, seed=0, first_task=0):
    """Return columns in which each site has its own row count, intercept and dose slope."""
    rng = np.random.default_rng(seed)
    sites = np.arange(task_count).repeat(rng.integers(12, 30, task_count))
    dose = rng.uniform(0, 10, len(sites))
    ward = rng.choice(["north", "south"], len(sites))
    intercept = rng.normal(50, 10, task_count)[sites]
    slope = rng.normal(0, 2, task_count)[sites]
    score = intercept + slope * dose + 5 * (ward == "north") + rng.normal(0, 1, len(sites))
    return {
        "<b>site</b>": [f"site {first_task + site}" for site in sites],
        "day": rng.permutation(len(sites)),
        "dose": dose.round(3),
        "ward": ward,
        "score": score.round(3),
    }


def write_table(path, columns, rows=slice(None), **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        cells = (np.asarray(column)[rows].tolist() for column in columns.values())
        csv.writer(file, **dialect).writerows([columns, *zip(*cells, strict=True)])
    return path
