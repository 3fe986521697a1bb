"""Benchmarks against every installed peer. Run `python -m benchmarks --help`."""
