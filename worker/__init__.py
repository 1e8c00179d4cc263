"""Celery workers and the jobs that they run."""
