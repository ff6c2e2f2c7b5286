"""The verifier's own readers."""
