"""What the ops that sample share: their geometry, their XLA forms and their native calls."""
