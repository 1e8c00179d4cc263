"""Settings, tables and queries, file storage, and the sending end of the job queue."""
