"""The speed benchmarks that `python -m benchmarks` runs."""
