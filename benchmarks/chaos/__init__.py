"""Send many submissions to a site while injecting faults, then check its invariants."""
