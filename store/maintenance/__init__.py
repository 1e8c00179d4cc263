"""Backup, retention, and the deletion of accounts and benchmarks."""
