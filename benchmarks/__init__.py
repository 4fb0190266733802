"""Benchmarks. A regular package, so that no installed `benchmarks` is found first."""
