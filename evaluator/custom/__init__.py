"""Benchmarks from a host's own recordings."""
