"""Stored results, their analyses and the baseline entries."""
