"""Programs that build, check and measure the project. None of them is installed."""
