"""Runs that take minutes or many gigabytes: `make test-slow`."""
