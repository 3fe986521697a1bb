"""Runs the sm_90 machine code of the kernels with no GPU, and counts what it does."""
