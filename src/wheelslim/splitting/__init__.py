"""The ways in which `split` shares a wheel among several."""
