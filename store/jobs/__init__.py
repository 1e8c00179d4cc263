"""The job queue, its leases and its workers."""
