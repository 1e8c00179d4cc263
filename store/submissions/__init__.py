"""The lifecycle of a submission."""
