"""Feed mutated files to the readers, under memory and time limits. Linux only."""
