"""Sizes: where the bytes are, what a plan would save, and the search for one that fits."""
