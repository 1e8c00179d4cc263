"""The baselines and their training, checkpoint loading and inference.

The web process may import `registry`, `run_config`, `settings` and `training.progress`, which do
not import torch.
"""
