"""Helpers that the tests import: cases, the float64 oracle, and the harness that compares them."""
