"""The whole detectors, without the peers."""
