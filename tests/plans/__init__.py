"""`explain`, `autotune`, `Tuning` and the report."""
