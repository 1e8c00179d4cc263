"""Speed benchmarks, simulations and fuzzers. docs/performance.md describes them."""
