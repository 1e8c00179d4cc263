"""Protocols, importers, prediction files and metrics. Needs NumPy alone."""
