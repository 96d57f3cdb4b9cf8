"""The meta-step, in NumPy: the reduction of task deltas, and the outer optimizer."""
