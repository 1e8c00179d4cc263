"""The Celery broker, which notifies workers of new jobs."""
