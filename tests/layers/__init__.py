"""The Flax layers and their loader."""
