"""The database row of each benchmark, and its challenge phase."""
