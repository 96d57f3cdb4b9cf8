"""Random generators that depend on a seed, a purpose and indices, never on earlier draws."""

from enum import IntEnum

import numpy as np


class RandomStream(IntEnum):
    """The purpose of a generator. Different purposes get independent numbers."""

    TASKS = 1
    EPISODES = 2
    ADAPTATION = 3
    SPLIT = 4
    SCRIBBLES = 5
    SINES = 6


def create_rng(seed: int, stream: RandomStream, *indices: int) -> np.random.Generator:
    """Create the generator for one element of a stream.

    Args:
        seed: The user's seed.
        stream: What the numbers are for.
        *indices: Identify the element, such as a meta-step and a task within it.
    """
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *indices)))
