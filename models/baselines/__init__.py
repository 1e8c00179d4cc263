"""The built-in models. The `*_hyperparameters` modules do not import torch."""
