"""The repository's docs, benchmarks and tools, and the selection of test cases."""
