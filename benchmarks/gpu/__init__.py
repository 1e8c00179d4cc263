"""`python -m benchmarks gpu`: checks and times the GPU path, through the real service."""
