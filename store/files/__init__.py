"""The lifecycle of stored files: submission files, benchmark copies and garbage collection."""
