"""Error messages, and the public helpers around the ops."""
