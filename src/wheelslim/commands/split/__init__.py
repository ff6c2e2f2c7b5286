"""`split`: share a wheel among several."""
