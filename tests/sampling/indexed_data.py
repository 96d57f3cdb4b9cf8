"""Data whose inputs identify their own rows."""

import numpy as np


def make_indexed_dataset(class_sizes):
    """Return features that hold their own row index, and shuffled string labels."""
    labels = np.repeat([f"c{index}" for index in range(len(class_sizes))], class_sizes)
    return np.arange(len(labels))[:, None], np.random.default_rng(0).permutation(labels)


def list_episode_rows(episodes):
    return [[*episode.support_rows, *episode.query_rows] for episode in episodes]
