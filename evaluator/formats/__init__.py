"""Readers of untrusted files, and file writing."""
