"""Meta-training: `train` on Ray workers, and `Learner` in the caller's process."""
