"""One handler for each job kind."""
