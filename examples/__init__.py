"""The demo; the notebooks beside it stand alone."""
