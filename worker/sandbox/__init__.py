"""Runs a model from an untrusted file in a confined child process. It needs no database."""
