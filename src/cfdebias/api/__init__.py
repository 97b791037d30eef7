"""The public entry points, which read the input, run the model and call the lower packages."""
