"""The parts of a training plan: stages, data, losses, optimizers and validation."""
