"""Shows and tunes the plans that the native passes follow."""
