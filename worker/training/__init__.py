"""The child process that trains a model, and its run directory."""
