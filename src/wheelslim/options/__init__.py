"""Options, checked once, whether they come from flags, a file or the Python API."""
