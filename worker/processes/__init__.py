"""Child processes: spawning, messages and supervision."""
