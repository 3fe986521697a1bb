"""What `python -m jaxdeform` checks, times and prints."""
