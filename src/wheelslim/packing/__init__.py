"""Build: encode slices, rewrite libraries, and hand them to a destination."""
