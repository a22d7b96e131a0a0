"""Benchmarks and the demo. `make bench` runs them."""
