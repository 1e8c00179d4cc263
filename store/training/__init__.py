"""Training runs of the reference baselines."""
