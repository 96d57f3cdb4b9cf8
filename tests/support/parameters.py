"""Hand-written parameter vectors."""

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters


def make_parameters(weights, statistics=(), moments=()):
    return Parameters(*(np.array(vector, np.float32) for vector in (weights, statistics, moments)))
