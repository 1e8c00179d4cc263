"""Deterministic prediction of one person. It shares the scorer of `multi_person`."""
